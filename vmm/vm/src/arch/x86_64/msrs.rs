//! Model-specific registers: which of them are state, and moving those in and out.

use std::ops::RangeInclusive;

use kvm_bindings::{Msrs, kvm_msr_entry};
use kvm_ioctls::{Kvm, VcpuFd};

use crate::kvm::{Error, failed};

pub(super) const TSC: u32 = 0x10;
pub(super) const TSC_DEADLINE: u32 = 0x6e0;

/// As firmware leaves them: fast string operations on; and the memory type range registers on,
/// with write-back everywhere.
pub(super) const INITIAL: [(u32, u64); 2] = [(0x1a0, 1), (0x2ff, 1 << 11 | 6)];

/// State that KVM leaves out of its list: the memory type range registers.
const UNLISTED: [RangeInclusive<u32>; 5] =
    [0x200..=0x20f, 0x250..=0x250, 0x258..=0x259, 0x268..=0x26f, 0x2ff..=0x2ff];

/// Listed, but not to be saved.
const SKIPPED: [RangeInclusive<u32>; 4] = [
    // The TSC moves with the clocks, and the other two are kvmclock's old names.
    0x10..=0x12,
    // VMX and Hyper-V, which no guest is offered.
    0x480..=0x492,
    0x4000_0000..=0x4000_ffff,
    // kvmclock's wall clock is a command: setting it writes guest RAM.
    0x4b56_4d00..=0x4b56_4d00,
];

/// Performance counters, which are inert where KVM lets us turn them off.
const COUNTERS: [RangeInclusive<u32>; 6] = [
    0xc1..=0xd2,
    0x186..=0x197,
    0x309..=0x30c,
    0x38d..=0x390,
    0xc001_0000..=0xc001_0007,
    0xc001_0200..=0xc001_020b,
];

/// The registers that this host can both read and write. After this, any refusal is an error.
pub(super) fn probe(kvm: &Kvm, vcpu: &VcpuFd, has_pmu: bool) -> Result<Vec<u32>, Error> {
    let listed = kvm.get_msr_index_list().map_err(failed("KVM_GET_MSR_INDEX_LIST"))?;
    let among =
        |ranges: &[RangeInclusive<u32>], msr| ranges.iter().any(|range| range.contains(&msr));
    let mut msrs = listed.as_slice().to_vec();
    msrs.extend(UNLISTED.into_iter().flatten());
    msrs.retain(|&msr| !among(&SKIPPED, msr) && (has_pmu || !among(&COUNTERS, msr)));
    msrs.sort_unstable();
    msrs.dedup();
    msrs.retain(|&msr| get(vcpu, &[msr]).and_then(|value| set(vcpu, &value)).is_ok());
    Ok(msrs)
}

/// Reads registers, as pairs of index and value.
pub(super) fn get(vcpu: &VcpuFd, indices: &[u32]) -> Result<Vec<(u32, u64)>, Error> {
    let mut msrs = entries(indices.iter().map(|&index| (index, 0)))?;
    let done = vcpu.get_msrs(&mut msrs).map_err(failed("KVM_GET_MSRS"))?;
    check_all_done(&msrs, done)?;
    Ok(msrs.as_slice().iter().map(|entry| (entry.index, entry.data)).collect())
}

/// Writes registers, in order.
pub(super) fn set(vcpu: &VcpuFd, values: &[(u32, u64)]) -> Result<(), Error> {
    let msrs = entries(values.iter().copied())?;
    check_all_done(&msrs, vcpu.set_msrs(&msrs).map_err(failed("KVM_SET_MSRS"))?)
}

/// KVM stops at the first register that it rejects, and only says how far it got.
fn check_all_done(msrs: &Msrs, done: usize) -> Result<(), Error> {
    msrs.as_slice().get(done).map_or(Ok(()), |rejected| Err(Error::Msr(rejected.index)))
}

fn entries(values: impl Iterator<Item = (u32, u64)>) -> Result<Msrs, Error> {
    let entries = values.map(|(index, data)| kvm_msr_entry { index, data, reserved: 0 });
    Msrs::from_entries(&entries.collect::<Vec<_>>())
        .map_err(|_| Error::Incompatible("it has too many model-specific registers".into()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::{Host, create_vcpus, create_vm};

    const LSTAR: u32 = 0xc000_0082;
    const KERNEL_GS_BASE: u32 = 0xc000_0102;

    #[test]
    fn a_template_masks_a_register_on_every_vcpu() {
        let host = Host::open().unwrap();
        let template = r#"{"msr_modifiers": [{"addr": "0x2ff", "bitmap": "0b00x"}]}"#;
        let cpu = host.shape_cpu(&serde_json::from_str(template).unwrap(), false).unwrap();
        for vcpu in create_vcpus(&create_vm(&host.kvm).unwrap(), &cpu, 2).unwrap() {
            assert_eq!(get(&vcpu, &[0x2ff]).unwrap(), [(0x2ff, 1 << 11)]);
        }
    }

    #[test]
    fn every_probed_register_round_trips_and_a_short_count_names_the_culprit() {
        let host = Host::open().unwrap();
        let vm = create_vm(&host.kvm).unwrap();
        let vcpu = &create_vcpus(&vm, &host.cpu, 1).unwrap()[0];
        assert!(host.facts.msrs.contains(&LSTAR) && host.facts.msrs.contains(&TSC_DEADLINE));
        set(vcpu, &get(vcpu, &host.facts.msrs).unwrap()).unwrap();

        // An address must be canonical, whatever KVM is told to ignore.
        let refused = set(vcpu, &[(LSTAR, 0x1000), (KERNEL_GS_BASE, 1 << 63), (LSTAR, 0x2000)]);
        assert!(matches!(refused, Err(Error::Msr(KERNEL_GS_BASE))), "{refused:?}");
    }
}
