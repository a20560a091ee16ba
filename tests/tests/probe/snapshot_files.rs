//! Firecracker's `/snapshot/create` and `/snapshot/load`.

use std::fs;
use std::path::Path;

use crate::model::Model;
use crate::support::*;

fn try_save(vmm: &Vmm, folder: &Path) -> Result<Value, Error> {
    let state = folder.join("state.snap");
    let memory = folder.join("memory.snap");
    let body = json!({"snapshot_type": "Full", "snapshot_path": state, "mem_file_path": memory});
    vmm.try_request("PUT", "/snapshot/create", body)
}

pub fn save(vmm: &Vmm, folder: &Path) {
    set_state(vmm, "Paused");
    try_save(vmm, folder).unwrap();
    set_state(vmm, "Resumed");
}

pub fn try_load<'a>(vmm: &'a Vmm, folder: &Path, resume: bool) -> Result<Sandbox<'a>, Error> {
    let memory = json!({"backend_type": "File", "backend_path": folder.join("memory.snap")});
    let body = json!({"snapshot_path": folder.join("state.snap"), "mem_backend": memory, "resume_vm": resume});
    vmm.try_request("PUT", "/snapshot/load", body).map(|_| vmm.sandbox("default"))
}

/// A monitor that has saved a guest in its own folder, and what that guest held.
fn saved() -> (Vmm, Model) {
    let vmm = Vmm::probe().start();
    let sandbox = boot_default(&vmm);
    let mut model = Model::new(&sandbox);
    model.dirty(&sandbox, 1000, 1, 1);
    sandbox.run("vector 77");
    save(&vmm, vmm.folder());
    (vmm, model)
}

#[test]
fn another_monitor_goes_on_from_the_files_and_never_changes_them() {
    let (source, model) = saved();
    let memory = fs::read(source.folder().join("memory.snap")).unwrap();
    assert_eq!(memory.len() as u64, 32 * MIB);
    let mut generations = vec![source.sandbox("default").run("generation")];
    for resume in [true, false] {
        let vmm = Vmm::probe().start();
        let sandbox = try_load(&vmm, source.folder(), resume).unwrap();
        if !resume {
            assert_eq!(vmm.get("/")["state"], "Paused");
            set_state(&vmm, "Resumed");
        }
        assert_eq!(ask_serial(&vmm, "vector"), "77");
        model.check_memory(&sandbox);
        let generation = sandbox.run("generation");
        assert!(!generations.contains(&generation));
        generations.push(generation);

        assert!(sandbox.atomic("fill; exit 1").rolled_back);
        model.check_memory(&sandbox);
        sandbox.run("fill");
    }
    assert!(fs::read(source.folder().join("memory.snap")).unwrap() == memory);
}

#[test]
fn saving_to_files_between_checkpoints_costs_neither_any_page() {
    let vmm = Vmm::probe().start();
    let sandbox = boot_default(&vmm);
    let mut model = Model::new(&sandbox);
    model.dirty(&sandbox, 500, 1, 1);
    let first = (sandbox.checkpoint().id, model.clone());
    model.dirty(&sandbox, 500, 2, 2);
    save(&vmm, vmm.folder());
    let second = (sandbox.checkpoint().id, model.clone());
    model.dirty(&sandbox, 500, 3, 3);
    save(&vmm, vmm.folder());

    for (id, then) in [&second, &first, &second] {
        sandbox.rollback_to(id);
        then.check_memory(&sandbox);
        sandbox.verify();
    }
    let other = Vmm::probe().start();
    model.check_memory(&try_load(&other, vmm.folder(), true).unwrap());
}

#[test]
fn saving_over_the_file_that_the_guest_maps_harms_neither() {
    let (source, original) = saved();
    let vmm = Vmm::probe().start();
    let sandbox = try_load(&vmm, source.folder(), true).unwrap();
    let loaded = sandbox.checkpoint();
    let mut model = original.clone();
    model.dirty(&sandbox, 500, 2, 2);
    save(&vmm, source.folder());

    model.check_memory(&sandbox);
    sandbox.rollback_to(&loaded.id);
    original.check_memory(&sandbox);
    let other = Vmm::probe().start();
    model.check_memory(&try_load(&other, source.folder(), true).unwrap());
}

#[test]
fn damaged_files_are_refused_by_name_and_a_good_load_still_works() {
    let (source, model) = saved();
    let vmm = Vmm::probe().start();
    let refuses = |name: &str, damaged: &[u8]| {
        let path = source.folder().join(name);
        let aside = source.folder().join("aside");
        fs::rename(&path, &aside).unwrap();
        assert_400(try_load(&vmm, source.folder(), true), name);
        fs::write(&path, damaged).unwrap();
        assert_400(try_load(&vmm, source.folder(), true), name);
        fs::rename(&aside, &path).unwrap();
    };
    let state = fs::read(source.folder().join("state.snap")).unwrap();
    let mut rng = Rng(5);
    for length in [0, 1, 16, state.len() / 2, state.len() - 1] {
        refuses("state.snap", &state[..length]);
    }
    for position in (0..32).chain((0..100).map(|_| rng.below(state.len() as u64) as usize)) {
        let mut flipped = state.clone();
        flipped[position] ^= 1 << (position % 8);
        refuses("state.snap", &flipped);
    }
    refuses("memory.snap", &[]);
    refuses("memory.snap", &[0; 4096]);
    model.check_memory(&try_load(&vmm, source.folder(), true).unwrap());
}

#[test]
fn saving_needs_a_paused_guest_and_a_writable_path_and_loading_needs_none() {
    let (vmm, model) = saved();
    assert_400(try_save(&vmm, vmm.folder()), "pause");
    assert_400(try_load(&vmm, vmm.folder(), true), "start");
    set_state(&vmm, "Paused");
    assert_400(try_save(&vmm, &vmm.folder().join("nowhere")), "nowhere");
    set_state(&vmm, "Resumed");
    model.check_memory(&vmm.sandbox("default"));
}

#[test]
fn another_snapshots_memory_file_is_refused_though_it_has_the_right_size() {
    let (source, _) = saved();
    let (twin, _) = saved();
    let later = source.folder().join("later");
    fs::create_dir(&later).unwrap();
    source.sandbox("default").run("dirty 1 2 3");
    save(&source, &later);

    let vmm = Vmm::probe().start();
    for wrong in [twin.folder(), &later] {
        fs::rename(wrong.join("memory.snap"), source.folder().join("memory.snap")).unwrap();
        assert_400(try_load(&vmm, source.folder(), true), "memory.snap\" does not hold");
    }
}

#[test]
fn a_drive_is_known_by_all_of_its_bytes_and_by_nothing_else() {
    let source = Vmm::probe().start();
    let drive = source.folder().join("drive.img");
    let mut contents = vec![7; 1 << 20];
    fs::write(&drive, &contents).unwrap();
    configure_default(&source);
    let body = json!({"drive_id": "d", "path_on_host": drive, "is_root_device": false, "copy_on_write": true});
    source.put("/drives/d", body);
    start_default(&source);
    save(&source, source.folder());
    let load_over = |contents: &[u8]| {
        fs::remove_file(&drive).unwrap();
        fs::write(&drive, contents).unwrap();
        try_load(&Vmm::probe().start(), source.folder(), true).map(drop)
    };
    load_over(&contents).unwrap();
    contents[1_000_000] = 8;
    assert_400(load_over(&contents), "drive.img");
}
