//! What a new guest sees of the CPU. A snapshot needs all of that, wherever and whenever it resumes.

use std::str::FromStr;

/// The most of the host's CPU that new guests see.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CpuBaseline {
    /// All but the features that microcode and kernel updates take away.
    #[default]
    Host,
    /// The level x86-64-v2, and AES.
    V2,
    /// The level x86-64-v3, which adds AVX2.
    V3,
    /// The level x86-64-v4, which adds AVX-512.
    V4,
}

impl FromStr for CpuBaseline {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_ascii_lowercase().as_str() {
            "host" => Ok(Self::Host),
            "x86-64-v2" => Ok(Self::V2),
            "x86-64-v3" => Ok(Self::V3),
            "x86-64-v4" => Ok(Self::V4),
            _ => Err("a baseline is host, x86-64-v2, x86-64-v3 or x86-64-v4"),
        }
    }
}

pub(super) const EAX: usize = 0;
pub(super) const EBX: usize = 1;
pub(super) const ECX: usize = 2;
pub(super) const EDX: usize = 3;

/// A leaf, a subleaf and a register.
pub(super) type Word = (u32, u32, usize);

pub(super) fn bits(numbers: &[u32]) -> u32 {
    numbers.iter().fold(0, |word, number| word | 1 << number)
}

impl CpuBaseline {
    /// The features of this word that a guest may see.
    pub(super) fn allows(self, word: Word) -> u32 {
        let level = match self {
            Self::Host => u32::MAX,
            Self::V2 => v2(word),
            Self::V3 => v2(word) | v3(word),
            Self::V4 => v2(word) | v3(word) | v4(word),
        };
        level & !withheld(word)
    }

    /// The feature by which a host is known to have the level.
    pub(super) fn landmark(self) -> Option<(&'static str, Word, u32)> {
        match self {
            Self::Host => None,
            Self::V2 => Some(("SSE4.2", (1, 0, ECX), 20)),
            Self::V3 => Some(("AVX2", (7, 0, EBX), 5)),
            Self::V4 => Some(("AVX-512", (7, 0, EBX), 16)),
        }
    }
}

fn withheld(word: Word) -> u32 {
    match word {
        // HLE, RTM, MPX and RDSEED.
        (7, 0, EBX) => bits(&[4, 11, 14, 18]),
        // WAITPKG.
        (7, 0, ECX) => bits(&[5]),
        // The rest of TSX: RTM_ALWAYS_ABORT, TSX_FORCE_ABORT and TSXLDTRK.
        (7, 0, EDX) => bits(&[11, 13, 16]),
        // MPX's state.
        (0xd, 0, EAX) => bits(&[3, 4]),
        // PV_UNHALT. KVM cannot save a kick that comes before the halt, so its vCPU would sleep on.
        (0x4000_0001, 0, EAX) => bits(&[7]),
        _ => 0,
    }
}

fn v2(word: Word) -> u32 {
    match word {
        // SSE3, PCLMUL, SSSE3, CX16, SSE4.1, SSE4.2, x2APIC, POPCNT, TSC deadline, AES, hypervisor.
        (1, 0, ECX) => bits(&[0, 1, 9, 13, 19, 20, 21, 23, 24, 25, 31]),
        // What every x86-64 CPU has.
        (1, 0, EDX) => 0x178b_fbff,
        (0x8000_0001, 0, EDX) => 0x2993_fbff,
        // The speculation controls: MD_CLEAR, IBRS, STIBP and SSBD; then the same for AMD, with IBPB.
        (7, 0, EDX) => bits(&[10, 26, 27, 31]),
        (0x8000_0008, 0, EBX) => bits(&[12, 14, 15, 24]),
        // The state of x87 and SSE.
        (0xd, 0, EAX) => bits(&[0, 1]),
        // LAHF.
        (0x8000_0001, 0, ECX) => bits(&[0]),
        // An invariant TSC.
        (0x8000_0007, 0, EDX) => bits(&[8]),
        // KVM's own features do not depend on the CPU.
        (0x4000_0001, 0, EAX) => u32::MAX,
        _ => 0,
    }
}

fn v3(word: Word) -> u32 {
    match word {
        // FMA, MOVBE, XSAVE, OSXSAVE, AVX, F16C and RDRAND.
        (1, 0, ECX) => bits(&[12, 22, 26, 27, 28, 29, 30]),
        // FSGSBASE, BMI1, AVX2, SMEP, BMI2 and ERMS.
        (7, 0, EBX) => bits(&[0, 3, 5, 7, 8, 9]),
        // AVX's state; XSAVEOPT; LZCNT.
        (0xd, 0, EAX) => bits(&[2]),
        (0xd, 1, EAX) => bits(&[0]),
        (0x8000_0001, 0, ECX) => bits(&[5]),
        _ => 0,
    }
}

fn v4(word: Word) -> u32 {
    match word {
        // AVX-512 F and DQ, ADX, SMAP, then AVX-512 CD, BW and VL.
        (7, 0, EBX) => bits(&[16, 17, 19, 20, 28, 30, 31]),
        // AVX-512's state.
        (0xd, 0, EAX) => bits(&[5, 6, 7]),
        _ => 0,
    }
}
