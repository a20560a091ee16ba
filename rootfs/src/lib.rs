//! Turns an OCI image into a root disk.
