//! The CPU that a guest sees: the host's, less what a snapshot cannot hold.

use std::arch::x86_64::__cpuid;

use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2};
use serde::{Deserialize, Serialize};

use super::baseline::{CpuBaseline, EAX, EBX, ECX, EDX, Word, bits};
use super::template::LeafMasks;

const REGISTER_NAMES: [&str; 4] = ["EAX", "EBX", "ECX", "EDX"];

/// Leaves that describe the host's topology, its counters, SGX and nested virtualisation.
const DROPPED_LEAVES: [u32; 7] = [0xa, 0xb, 0x12, 0x1f, 0x8000_000a, 0x8000_001e, 0x8000_0022];

/// Of KVM's own features: no I/O delay, kvmclock, paravirtual EOI, unhalt and IPIs, and the stable
/// clock. Asynchronous page faults are left out, since one that is outstanding at a checkpoint
/// would never be answered, and so is steal time, which would dirty an idle guest.
const KVM_FEATURES: u32 = 1 << 1 | 1 << 3 | 1 << 6 | 1 << 7 | 1 << 11 | 1 << 24;

/// The registers, by leaf and subleaf, whose bits are features that a guest may have come to use.
const FEATURES: [(u32, u32, &[usize]); 11] = [
    (1, 0, &[ECX, EDX]),
    (7, 0, &[EBX, ECX, EDX]),
    (7, 1, &[EAX, EDX]),
    (7, 2, &[EDX]),
    (0xd, 0, &[EAX, EDX]),
    (0xd, 1, &[EAX, ECX]),
    (0x4000_0001, 0, &[EAX]),
    (0x8000_0001, 0, &[ECX, EDX]),
    (0x8000_0007, 0, &[EDX]),
    (0x8000_0008, 0, &[EBX]),
    (0x8000_0021, 0, &[EAX]),
];

/// Bits of [`FEATURES`] that only describe the CPU. A guest that saw one runs well without it.
fn hints(word: Word) -> u32 {
    match word {
        // Fast string instructions: ERMS; FSRM; FZRM, FSRS and FSRC.
        (7, 0, EBX) => bits(&[9]),
        (7, 0, EDX) => bits(&[4]),
        (7, 1, EAX) => bits(&[10, 11, 12]),
        // AMD's: XSAVE keeps the error pointers, IBRS is preferred and acts within a mode, no LMSLE.
        (0x8000_0008, 0, EBX) => bits(&[2, 18, 19, 20]),
        _ => 0,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Leaf {
    leaf: u32,
    /// `None` where the leaf ignores it.
    subleaf: Option<u32>,
    registers: [u32; 4],
}

/// A CPU, without its place in a machine. A snapshot keeps the one that it was booted on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CpuModel {
    cpuid: Vec<Leaf>,
    tsc_khz: u32,
    /// Each core has two threads.
    #[serde(default)]
    pub smt: bool,
    /// The values that a template gives registers at boot.
    #[serde(default)]
    pub msrs: Vec<(u32, u64)>,
}

impl CpuModel {
    /// All that a guest could be shown of a host whose KVM supports these leaves.
    pub fn offered(supported: &[kvm_cpuid_entry2], tsc_khz: u32) -> Self {
        let kept = supported.iter().filter(|entry| !DROPPED_LEAVES.contains(&entry.function));
        let cpuid = kept.map(|entry| {
            let indexed = entry.flags & KVM_CPUID_FLAG_SIGNIFCANT_INDEX != 0;
            let registers = [entry.eax, entry.ebx, entry.ecx, entry.edx];
            let leaf =
                Leaf { leaf: entry.function, subleaf: indexed.then_some(entry.index), registers };
            // KVM reports the id of whichever host CPU we happen to run on.
            leaf.masked().placed(0, 1, 1)
        });
        Self { cpuid: cpuid.collect(), tsc_khz, smt: false, msrs: Vec::new() }
    }

    /// This CPU, as far as the baseline shows it. The error names a feature that it lacks.
    pub fn within(&self, baseline: CpuBaseline) -> Result<Self, &'static str> {
        if let Some((name, (leaf, subleaf, register), bit)) = baseline.landmark()
            && self.registers(leaf, subleaf)[register] & 1 << bit == 0
        {
            return Err(name);
        }
        let mut shown = self.clone();
        for (leaf, subleaf, registers) in FEATURES {
            if let Some(found) = shown.cpuid.iter_mut().find(|found| found.is(leaf, subleaf)) {
                for &register in registers {
                    found.registers[register] &= baseline.allows((leaf, subleaf, register));
                }
            }
        }
        Ok(shown)
    }

    /// This CPU under a template, which may show any of the features that are `offered`.
    pub fn with_masks(&self, masks: &[LeafMasks], offered: &Self) -> Result<Self, String> {
        let mut masked = self.clone();
        for masks in masks {
            let leaf = masks.leaf.0;
            let subleaf = masks.subleaf.0;
            let mut absent = [0; 4];
            let found = masked.cpuid.iter_mut().find(|found| found.is(leaf, subleaf));
            let registers = found.map_or(&mut absent, |found| &mut found.registers);
            for mask in &masks.modifiers {
                let register = &mut registers[mask.register as usize];
                *register = mask.bitmap.apply((*register).into()) as u32;
            }
            if absent != [0; 4] {
                return Err(format!("guests have no CPUID {leaf:#x}.{subleaf}"));
            }
        }
        masked.check_features(offered).map(|()| masked)
    }

    /// The leaves of vCPU number `index`, of the `count` in one package.
    pub fn leaves(&self, index: u8, count: u8) -> Vec<kvm_cpuid_entry2> {
        let index = u32::from(index);
        let count = u32::from(count);
        let threads = if self.smt { count.min(2) } else { 1 };
        let topology = [
            [id_bits(threads), threads, 1 << 8, index],
            [id_bits(count), count, 2 << 8 | 1, index],
            [0, 0, 2, index],
        ];
        let topology = (0..).zip(topology).map(|(n, registers)| Leaf {
            leaf: 0xb,
            subleaf: Some(n),
            registers,
        });
        let leaves =
            self.cpuid.iter().map(|leaf| leaf.placed(index, count, threads)).chain(topology);
        let entries = leaves.map(|Leaf { leaf, subleaf, registers: [eax, ebx, ecx, edx] }| {
            let flags = subleaf.map_or(0, |_| KVM_CPUID_FLAG_SIGNIFCANT_INDEX);
            let index = subleaf.unwrap_or(0);
            kvm_cpuid_entry2 { function: leaf, index, flags, eax, ebx, ecx, edx, padding: [0; 3] }
        });
        entries.collect()
    }

    /// Fails unless `host` is from the same vendor.
    pub fn check_vendor(&self, host: &Self) -> Result<(), String> {
        if self.registers(0, 0)[EBX..] != host.registers(0, 0)[EBX..] {
            return Err("it is for another vendor's CPU".into());
        }
        Ok(())
    }

    /// For a host that cannot scale the TSC.
    pub fn check_tsc_rate(&self, host: &Self) -> Result<(), String> {
        // Calibration differs a little from one boot of a host to the next.
        let saved = self.tsc_khz;
        let ours = host.tsc_khz;
        if saved.abs_diff(ours) > ours / 100 {
            return Err(format!(
                "its TSC ran at {saved} kHz, and this one cannot be scaled from {ours} kHz"
            ));
        }
        Ok(())
    }

    /// Fails, naming what is missing, unless `host` has every feature of this CPU.
    pub fn check_features(&self, host: &Self) -> Result<(), String> {
        for (leaf, subleaf, registers) in FEATURES {
            let needed = self.registers(leaf, subleaf);
            let offered = host.registers(leaf, subleaf);
            for &register in registers {
                let bits =
                    needed[register] & !offered[register] & !hints((leaf, subleaf, register));
                if bits != 0 {
                    let name = REGISTER_NAMES[register];
                    return Err(format!(
                        "the CPU lacks CPUID {leaf:#x}.{subleaf} {name} bits {bits:#x}"
                    ));
                }
            }
        }
        Ok(())
    }

    /// Bytes that differ between CPUs that a guest could tell apart.
    pub fn fingerprint(&self) -> Vec<u8> {
        // KVM describes the caches of whichever core asks, and a CPU may have two kinds.
        const CACHES: [u32; 6] = [2, 4, 0x18, 0x8000_0005, 0x8000_0006, 0x8000_001d];
        let leaves = self.cpuid.iter().filter(|leaf| !CACHES.contains(&leaf.leaf));
        let words = leaves.flat_map(|leaf| [leaf.leaf].into_iter().chain(leaf.registers));
        words.flat_map(u32::to_le_bytes).collect()
    }

    /// The rate of its TSC.
    pub fn tsc_khz(&self) -> u32 {
        self.tsc_khz
    }

    fn registers(&self, leaf: u32, subleaf: u32) -> [u32; 4] {
        let found = self.cpuid.iter().find(|found| found.is(leaf, subleaf));
        found.map_or([0; 4], |leaf| leaf.registers)
    }
}

impl Leaf {
    fn is(&self, leaf: u32, subleaf: u32) -> bool {
        self.leaf == leaf && self.subleaf.unwrap_or(0) == subleaf
    }

    fn masked(mut self) -> Self {
        let r = &mut self.registers;
        match (self.leaf, self.subleaf.unwrap_or(0)) {
            // No MONITOR, VMX or PDCM; but the TSC deadline timer, and a hypervisor.
            (1, _) => r[ECX] = r[ECX] & !(1 << 3 | 1 << 5 | 1 << 15) | 1 << 24 | 1 << 31,
            // No SGX, and no CET, whose shadow stack pointer is in none of the saved state.
            (7, 0) => {
                r[EBX] &= !(1 << 2);
                r[ECX] &= !(1 << 7 | 1 << 30);
                r[EDX] &= !(1 << 20 | 1 << 22 | 1 << 24 | 1 << 25);
            }
            // No AMX either. Its state needs a permission that we do not ask for, and before Linux
            // 6.4 KVM then offers half of it, on which a guest dies as it boots.
            (7, 1) => (r[EAX], r[EDX]) = (r[EAX] & !(1 << 21), r[EDX] & !(1 << 8)),
            (0xd, 0) => r[EAX] &= !(1 << 17 | 1 << 18),
            (0x4000_0001, _) => *r = [r[EAX] & KVM_FEATURES, 0, 0, 0],
            // No SVM, AMD topology leaves or core counters.
            (0x8000_0001, _) => r[ECX] &= !(1 << 2 | 1 << 22 | 1 << 23),
            // The brand string, which KVM leaves empty.
            (0x8000_0002..=0x8000_0004, _) => {
                let host = __cpuid(self.leaf);
                *r = [host.eax, host.ebx, host.ecx, host.edx];
            }
            _ => {}
        }
        self
    }

    fn placed(mut self, index: u32, count: u32, threads: u32) -> Self {
        let r = &mut self.registers;
        let ids = count.next_power_of_two();
        match self.leaf {
            1 => {
                r[EBX] = r[EBX] & 0xffff | ids << 16 | index << 24;
                r[EDX] |= 1 << 28;
            }
            // Caches: each core has its own, except for the third level.
            4 if r[EAX] & 0x1f != 0 => {
                let sharing = if r[EAX] >> 5 & 7 == 3 { ids - 1 } else { threads - 1 };
                r[EAX] = r[EAX] & 0x3fff | sharing << 14 | (ids / threads - 1) << 26;
            }
            0x8000_0008 => r[ECX] = id_bits(count) << 12 | (count - 1),
            _ => {}
        }
        self
    }
}

fn id_bits(count: u32) -> u32 {
    count.next_power_of_two().ilog2()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn model(leaf_7_ebx: u32, tsc_khz: u32) -> CpuModel {
        let leaf = Leaf { leaf: 7, subleaf: Some(0), registers: [0, leaf_7_ebx, 0, 0] };
        CpuModel { cpuid: vec![leaf], tsc_khz, smt: false, msrs: Vec::new() }
    }

    #[test]
    fn a_snapshot_runs_wherever_its_features_exist() {
        assert!(model(0b01, 2_600_000).check_features(&model(0b11, 2_600_900)).is_ok());
        assert!(model(0b01, 2_600_000).check_tsc_rate(&model(0b11, 2_600_900)).is_ok());
    }

    #[test]
    fn a_snapshot_runs_where_string_instructions_are_not_said_to_be_fast() {
        assert!(model(1 << 9 | 1, 2_600_000).check_features(&model(1, 2_600_000)).is_ok());
    }

    #[test]
    fn no_part_of_amx_is_offered() {
        let leaf = Leaf { leaf: 0xd, subleaf: Some(0), registers: [0x202e7, 0, 0, 0] };
        assert_eq!(leaf.masked().registers[EAX], 0x2e7);
    }

    #[test]
    fn cores_with_other_caches_have_one_fingerprint() {
        let with = |leaf, value| {
            let cpuid = vec![Leaf { leaf, subleaf: None, registers: [value; 4] }];
            CpuModel { cpuid, ..model(0, 0) }.fingerprint()
        };
        assert!(with(4, 1) == with(4, 2) && with(7, 1) != with(7, 2));
    }

    #[test]
    fn a_template_that_hides_a_feature_lets_a_snapshot_run_without_it() {
        let masks = |bitmap| {
            let modifiers = serde_json::json!([{"register": "ebx", "bitmap": bitmap}]);
            let leaf = serde_json::json!({"leaf": "0x7", "subleaf": "0", "modifiers": modifiers});
            [serde_json::from_value(leaf).unwrap()]
        };
        let newer = model(0b11, 2_600_000);
        let older = model(0b01, 2_600_000);
        assert!(newer.with_masks(&masks("0b0x"), &newer).unwrap().check_features(&older).is_ok());
        assert!(older.with_masks(&masks("0b1x"), &older).is_err());
    }

    #[test]
    fn a_missing_feature_or_another_clock_rate_is_named() {
        let saved = model(0b11, 2_600_000);
        let refusal = saved.check_features(&model(0b01, 2_600_000)).unwrap_err();
        assert!(refusal.ends_with("lacks CPUID 0x7.0 EBX bits 0x2"));
        let refusal = saved.check_tsc_rate(&model(0b11, 3_000_000)).unwrap_err();
        assert!(refusal.ends_with("scaled from 3000000 kHz"));
    }

    #[test]
    fn a_new_guest_outlasts_the_withdrawal_of_tsx_mpx_and_rdseed() {
        let updated = model(!bits(&[4, 11, 14, 18]), 0);
        let booted = model(u32::MAX, 0).within(CpuBaseline::Host).unwrap();
        assert_eq!(booted, updated);
    }

    #[test]
    fn unlike_hosts_show_one_cpu_under_a_baseline_that_both_have() {
        let haswell = model(0x27a9, 0);
        let newest = model(u32::MAX, 0);
        assert_eq!(
            newest.within(CpuBaseline::V3).unwrap(),
            haswell.within(CpuBaseline::V3).unwrap()
        );
        assert!(haswell.within(CpuBaseline::V4).unwrap_err().to_string().contains("AVX-512"));
    }
}
