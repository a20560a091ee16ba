//! A short, repeatable run of every target.

use coppice_fuzz::TARGETS;

#[test]
fn every_seed_is_accepted_and_no_mutation_of_one_does_harm() {
    let mut state = 1_u64;
    let mut below = |bound: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % bound
    };
    for target in TARGETS {
        let seeds = (target.seeds)();
        let mut refused = 0;
        for (number, seed) in seeds.iter().enumerate() {
            assert!((target.run)(seed), "{} refuses its seed {number}", target.name);
        }
        for _ in 0..2000 {
            let mut input = seeds[below(seeds.len())].clone();
            for _ in 0..=below(4) {
                let at = below(input.len());
                match below(8) {
                    0 => input.truncate(at + 1),
                    1 => input.insert(at, below(256) as u8),
                    2 => input[at] = 0xff,
                    _ => input[at] ^= 1 << below(8),
                }
            }
            refused += usize::from(!(target.run)(&input));
        }
        assert!(refused > 0, "{} accepts everything", target.name);
    }
}
