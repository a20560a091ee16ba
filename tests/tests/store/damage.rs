//! Files of a store that were cut short or had a bit flipped.

use std::fs;

use crate::support::*;

/// Everything that the monitor says when it is asked to read a sandbox in full.
fn complaint(sandbox: Result<Sandbox, Error>) -> String {
    let read = |sandbox: Sandbox| sandbox.try_post("verify", json!({}));
    sandbox.and_then(read).expect_err("the damage went unnoticed").to_string()
}

#[test]
fn each_damaged_file_is_refused_by_name_and_the_others_still_open() {
    let vmm = with_store().start();
    let bystander = Saved::persisted(&vmm.create_with(json!({"memory_mib": 4})), SMALL, 1);
    let store = vmm.folder().join("store");
    let all = || ["layers", "snapshots", "sandboxes"].map(|kind| files(&store.join(kind))).concat();
    let spared = all();
    let sandbox = vmm.create_with(json!({"name": "asleep"}));
    let chain = [Saved::persisted(&sandbox, LARGE, 2), Saved::persisted(&sandbox, SMALL, 3)];
    change(&sandbox, SMALL, 4);
    let held = contents(&sandbox);
    sandbox.suspend();
    let id = sandbox.id.clone();
    let mut setup = vmm.stop();

    let victims: Vec<_> = all().into_iter().filter(|path| !spared.contains(path)).collect();
    assert!(victims.len() >= 7, "{victims:?}");
    let mut rng = Rng(7);
    for path in victims {
        let sound = fs::read(&path).unwrap();
        let name = name_of(&path);
        let end = sound.len();
        let cuts = [0, end / 2, end - 1].map(|length| sound[..length].to_vec());
        let places = [0, 9, end / 2, end - 1, rng.below(end as u64) as usize];
        let damages = cuts.into_iter().chain(places.map(|place| flipped(&sound, place)));
        let (first, step) = rounds((0, 1), (1, 4));
        for damaged in damages.skip(first).step_by(step) {
            replace(&path, &damaged);
            let vmm = setup.start();
            let said = complaint(match name.get(..3) {
                Some("sn-") => vmm.try_create(json!({"snapshot": name})),
                _ => Ok(vmm.sandbox(&id)),
            });
            assert!(said.contains(name), "{} is not named in: {said}", path.display());
            bystander.check(&vmm);
            setup = vmm.stop();
        }
        replace(&path, &sound);
    }
    // Nothing was cleared away in the meantime, so mending the files is enough.
    let vmm = setup.start();
    chain.iter().for_each(|saved| saved.check(&vmm));
    assert_eq!(contents(&vmm.sandbox("asleep")), held);
}

#[test]
fn a_guest_whose_pages_cannot_be_read_stops_with_the_files_name() {
    let vmm = with_store().start();
    let sandbox = vmm.create();
    let sound = Saved::persisted(&sandbox, SMALL, 1);
    sandbox.run("fill");
    let saved = Saved::persisted(&sandbox, 1, 2);
    let layer = saved.layer(&vmm);
    let bytes = fs::read(&layer).unwrap();
    let mut setup = vmm.stop();
    for while_running in [false, true] {
        replace(
            &layer,
            &if while_running { bytes.clone() } else { flipped(&bytes, bytes.len() / 2) },
        );
        let vmm = setup.start();
        let sandbox = saved.open(&vmm);
        if while_running {
            fs::File::options().write(true).open(&layer).unwrap().set_len(MIB).unwrap();
        }
        let output = sandbox.exec(json!({"command": "sum"}));
        assert!(output.stdout.is_empty(), "{output:?}");
        assert!(output.guest_failure.as_ref().unwrap().contains(name_of(&layer)), "{output:?}");
        assert!(text(&sandbox.info()["stop_reason"]).contains(name_of(&layer)));

        sandbox.rollback_to(&sound.id);
        assert_eq!(contents(&sandbox), sound.contents);
        setup = vmm.stop();
    }
}

#[test]
fn a_damaged_working_set_is_named_and_ignored() {
    let vmm = with_store().start();
    let saved = Saved::persisted(&vmm.create(), LARGE, 1);
    let vmm = vmm.stop().start();
    saved.check(&vmm);
    vmm.post("/v1/shutdown", json!({}));
    vmm.wait_for_exit();
    let hint = files(&vmm.folder().join("store/hints")).pop().expect("no working set");
    let sound = fs::read(&hint).unwrap();
    let mut setup = vmm.stop();
    for damaged in [sound[..sound.len() / 2].to_vec(), flipped(&sound, sound.len() / 2)] {
        fs::write(&hint, damaged).unwrap();
        let vmm = setup.start();
        saved.check(&vmm);
        assert!(vmm.log().contains(name_of(&hint)));
        setup = vmm.stop();
    }
}

#[test]
fn a_damaged_upload_is_refused_by_name_and_adds_nothing() {
    let source = with_store().start();
    let saved = Saved::persisted(&source.create(), LARGE, 1);
    let listing = source.get(&format!("{}/layers", saved.route()));
    let ids: Vec<_> =
        listing["layers"].as_array().unwrap().iter().map(|it| text(&it["id"])).collect();
    let read = |id: &str| fs::read(source.folder().join("store/layers").join(id)).unwrap();

    let vmm = with_store().start();
    let offer = |victim: &str, bytes: &[u8]| {
        for id in &ids {
            let bytes = if id == victim { bytes.to_vec() } else { read(id) };
            vmm.connect().put_bytes(&format!("/v1/layers/{id}/0"), &bytes).unwrap();
        }
        vmm.try_request("POST", "/v1/snapshots", json!({"layers": ids, "id": saved.id}))
    };
    let mut rng = Rng(3);
    for (id, other) in ids.iter().zip(ids.iter().rev()) {
        let sound = read(id);
        assert_names(offer(id, &sound[..sound.len() - 1]), id);
        assert_names(offer(id, &read(other)), id);
        assert_names(offer(id, &[&sound[..16], &[0xFF; 4096]].concat()), id);
        for _ in 0..rounds(20, 5) {
            assert_names(offer(id, &flipped(&sound, rng.below(sound.len() as u64) as usize)), id);
        }
    }
    assert!(
        vmm.connect().put_bytes("/v1/layers/..%2Foutside/0", b"x").unwrap_err().code().is_some()
    );
    for folder in ["layers", "snapshots", "tmp"] {
        assert!(files(&vmm.folder().join("store").join(folder)).is_empty(), "{folder}");
    }
    offer("", &[]).unwrap();
    saved.check(&vmm);
}

#[test]
fn damage_is_the_hosts_fault_and_is_told_to_whoever_asks_by_name() {
    let vmm = with_store().start();
    let sandbox = vmm.create_with(json!({"name": "box"}));
    let saved = Saved::persisted(&sandbox, SMALL, 1);
    sandbox.suspend();
    let victims = [saved.layer(&vmm), vmm.folder().join("store/sandboxes").join(&sandbox.id)];
    let setup = vmm.stop();
    for path in victims {
        let sound = fs::read(&path).unwrap();
        replace(&path, &flipped(&sound, sound.len() / 2));
    }
    let vmm = setup.start();
    assert_refused(saved.try_open(&vmm), "internal", "damaged");
    assert_names(vmm.sandbox("box").try_post("exec", json!({"command": "state"})), "damaged");
    user_of(&vmm).try_run("rm box").ends(1, "damaged");
}
