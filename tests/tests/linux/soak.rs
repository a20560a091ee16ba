//! Random work, checkpoints and rollbacks under traffic, against a model.

use coppice_tests::{Rng, assert_refused, json, rounds};

use crate::support::{Connection, Guest, assert_no_complaint, finish, monitor, served_sandbox};

const SLOTS: usize = 6;
/// More than the sockets between the guest and the test hold, so some is always on its way.
const FLOOD: usize = 600_000;

/// A word and how often it repeats: for each piece of memory, then for each file.
#[derive(Clone, Default)]
struct Model([(u64, u64); 2 * SLOTS]);

impl Model {
    fn change(&mut self, rng: &mut Rng, guest: &mut Connection) {
        let index = rng.below(self.0.len() as u64) as usize;
        let (word, count) = match rng.below(6) {
            0 => (0, 0),
            _ => (rng.below(u64::MAX), 1 + rng.below(20_000)),
        };
        self.0[index] = (word, count);
        guest.ask(&format!("change({}, {word}, {count}, {})", index % SLOTS, index / SLOTS));
    }

    #[track_caller]
    fn assert_matches(&self, guest: &mut Connection, round: usize) {
        let expected = self.0.map(|(word, count)| format!("{word}x{count}")).join(" ");
        assert_eq!(guest.ask(&format!("state({SLOTS})")), expected, "round {round}");
    }
}

fn soak(count: usize, vcpus: u64, seed: u64) {
    let vmm = monitor();
    let sandbox = served_sandbox(&vmm, vcpus);
    let mut guest = Connection::open(&vmm);
    guest.ask("start_disk_traffic()");
    let mut rng = Rng(seed);
    let mut model = Model::default();
    let mut nodes = vec![(sandbox.checkpoint().id, model.clone())];

    for round in 0..count {
        let flag = format!("/run/streaming.{round}");
        let line = format!("{round:0200}");
        let command =
            format!(": >{flag}; echo {line}; while [[ -e {flag} ]]; do echo {line}; done");
        let mut stream = sandbox.begin("exec", json!({"command": command}));
        for _ in 0..=rng.below(3) {
            model.change(&mut rng, &mut guest);
        }
        guest.ask(&format!("await_file('{flag}')"));
        guest.send(&format!("'x' * {FLOOD}"));

        // A third of the rounds each: checkpoint, both, rollback.
        let choice = rng.below(3);
        let saves = choice <= 1;
        let restores = choice >= 1;
        if saves {
            nodes.push((sandbox.checkpoint().id, model.clone()));
        }
        if restores {
            let (node, saved) = rng.pick(&nodes);
            sandbox.rollback_to(node);
            model = saved.clone();
            guest.assert_ends();
            guest = Connection::open(&vmm);
        } else {
            assert!(guest.receive() == "x".repeat(FLOOD), "round {round}");
        }
        sandbox.verify();

        // This also ends the stream that a restored node was in the middle of.
        guest.ask("remove_all('/run/streaming.*')");
        if restores {
            assert_refused(stream.receive(), "interrupted_by_rollback", "rollback");
        } else {
            let output = finish(stream);
            let whole = output
                .success()
                .lines()
                .all(|got| got == line || output.truncated && line.starts_with(got));
            assert!(whole && !output.stdout.is_empty(), "round {round}");
        }
        model.assert_matches(&mut guest, round);
        if round % 10 == 9 || round + 1 == count {
            guest.ask("drop_caches()");
            model.assert_matches(&mut guest, round);
        }
        assert_eq!(guest.ask("progress()"), "[]", "round {round}");
        // Every round, since the next rollback rewinds the log.
        assert_no_complaint(&guest.ask("kernel_log()"));
    }
    sandbox.assert_quiet_kernel();
}

#[test]
fn rounds_under_traffic_match_the_model_on_one_vcpu_and_on_two() {
    soak(rounds(10, 2), 1, 3);
    soak(rounds(10, 2), 2, 4);
}

#[test]
#[ignore = "a soak"]
fn two_hundred_rounds_under_traffic_match_the_model_on_one_vcpu() {
    soak(200, 1, 1);
}

#[test]
#[ignore = "a soak"]
fn two_hundred_rounds_under_traffic_match_the_model_on_two_vcpus() {
    soak(200, 2, 2);
}
