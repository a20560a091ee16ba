//! Masks over CPUID and model-specific registers, which give guests on unlike hosts one CPU.

use serde::{Deserialize, Serialize};

/// Changes to the CPU that a guest sees. It is read from, and written as, one of Firecracker's
/// custom CPU templates for x86-64.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CpuTemplate {
    /// What KVM must have.
    pub kvm_capabilities: Vec<Capability>,
    /// Masks over CPUID.
    pub cpuid_modifiers: Vec<LeafMasks>,
    /// Masks over model-specific registers.
    pub msr_modifiers: Vec<MsrMask>,
}

impl CpuTemplate {
    /// One of Firecracker's static templates: `T2`, a Haswell, or `T2A`, its like for AMD.
    pub fn named(name: &str) -> Option<Self> {
        use Register::{Eax, Ebx, Ecx, Edx};
        // Each is a leaf, a subleaf, a register, the bits to clear and those to set.
        let mut changes = vec![
            (1, 0, Eax, 0x0ffc_390d, 0x0003_06f2),
            (1, 0, Ecx, 0x0004_cdfc, 0),
            (1, 0, Edx, 0xe864_0000, 0x1080),
            (7, 0, Ebx, 0xffef_d814, 0x200),
            (7, 0, Ecx, 0x4041_5f5e, 0),
            (7, 0, Edx, 0x11c, 0),
            (0xd, 0, Eax, 0x2f8, 0),
            (0xd, 1, Eax, 0xe, 0),
            (0x8000_0001, 0, Ecx, 0x2000_0100, 0),
            (0x8000_0001, 0, Edx, 0x0400_0000, 0),
            (0x8000_0008, 0, Ebx, 0x200, 0),
        ];
        match name {
            "T2" => {}
            "T2A" => changes.extend([
                (0x8000_0001, 0, Ecx, 0xc4, 0),
                (0x8000_0001, 0, Edx, 0x0240_0000, 0),
                (0x8000_0008, 0, Ebx, 1, 0x001c_0004),
            ]),
            _ => return None,
        }
        let masks = changes.into_iter().map(|(leaf, subleaf, register, cleared, set)| LeafMasks {
            leaf: Number(leaf),
            subleaf: Number(subleaf),
            flags: 0,
            modifiers: vec![RegisterMask { register, bitmap: Mask { cleared, set } }],
        });
        Some(Self { cpuid_modifiers: masks.collect(), ..Self::default() })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LeafMasks {
    pub leaf: Number,
    pub subleaf: Number,
    /// KVM knows which leaves have subleaves, so this is only kept.
    #[serde(default)]
    flags: u32,
    pub modifiers: Vec<RegisterMask>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RegisterMask {
    pub register: Register,
    pub bitmap: Mask<32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Register {
    #[serde(alias = "EAX")]
    Eax,
    #[serde(alias = "EBX")]
    Ebx,
    #[serde(alias = "ECX")]
    Ecx,
    #[serde(alias = "EDX")]
    Edx,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MsrMask {
    pub addr: Number,
    pub bitmap: Mask<64>,
}

/// Written in a string, in any of three bases.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Number(pub u32);

impl TryFrom<String> for Number {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (digits, base) = match text.split_at_checked(2) {
            Some(("0x" | "0X", digits)) => (digits, 16),
            Some(("0b" | "0B", digits)) => (digits, 2),
            _ => (text.as_str(), 10),
        };
        let number = u32::from_str_radix(digits, base);
        number.map(Self).map_err(|_| format!("{text:?} is not a number of 32 bits"))
    }
}

impl From<Number> for String {
    fn from(number: Number) -> Self {
        format!("{:#x}", number.0)
    }
}

/// One that the host must have; or, after a `!`, one that it need not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Capability {
    pub number: u32,
    pub needed: bool,
}

impl TryFrom<String> for Capability {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let Number(number) = text.strip_prefix('!').unwrap_or(&text).to_owned().try_into()?;
        Ok(Self { number, needed: !text.starts_with('!') })
    }
}

impl From<Capability> for String {
    fn from(Capability { number, needed }: Capability) -> Self {
        format!("{}{number}", if needed { "" } else { "!" })
    }
}

/// Written as bits that are `0`, `1` or `x` for unchanged, as are any left out at the top.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Mask<const BITS: usize> {
    cleared: u64,
    set: u64,
}

impl<const BITS: usize> Mask<BITS> {
    pub fn apply(self, value: u64) -> u64 {
        value & !self.cleared | self.set
    }
}

impl<const BITS: usize> TryFrom<String> for Mask<BITS> {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let lower = text.to_ascii_lowercase();
        let digits =
            lower.strip_prefix("0b").unwrap_or(&lower).bytes().filter(|&byte| byte != b'_');
        let mut mask = Self::default();
        for (bit, digit) in digits.rev().enumerate() {
            match digit {
                b'0' if bit < BITS => mask.cleared |= 1 << bit,
                b'1' if bit < BITS => mask.set |= 1 << bit,
                b'x' if bit < BITS => {}
                _ => return Err(format!("{text:?} is not up to {BITS} of '0', '1' and 'x'")),
            }
        }
        Ok(mask)
    }
}

impl<const BITS: usize> From<Mask<BITS>> for String {
    fn from(mask: Mask<BITS>) -> Self {
        let digit = |bit| match (mask.cleared >> bit & 1, mask.set >> bit & 1) {
            (1, _) => '0',
            (_, 1) => '1',
            _ => 'x',
        };
        "0b".chars().chain((0..BITS).rev().map(digit)).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_mask_changes_just_the_bits_that_it_names(digits in "[01x]{0,70}", value: u64) {
            let mask = Mask::<64>::try_from(format!("0b_{digits}"));
            prop_assert_eq!(mask.is_ok(), digits.len() <= 64);
            if let Ok(mask) = mask {
                let padded = format!("{digits:x>64}");
                let old = format!("{value:064b}");
                let new = padded.chars().zip(old.chars()).map(|(m, old)| if m == 'x' { old } else { m });
                prop_assert_eq!(format!("{:064b}", mask.apply(value)), new.collect::<String>());
                prop_assert_eq!(String::from(mask), format!("0b{padded}"));
            }
        }
    }
}
