//! A KVM monitor that checkpoints, rolls back and forks Linux VMs.
