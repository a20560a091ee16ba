//! What a guest sees of the CPU, and snapshots from a host whose CPU was another.

use std::fs;

use ciborium::Value as Cbor;
use kvm_ioctls::{Cap, Kvm};

use crate::flags::{assert_fails, run};
use crate::snapshot_files::{save, try_load};
use crate::support::*;

/// The magic, the version, a checksum of the rest, and the length of the body.
const HEADER: usize = 24;

fn field<'a>(map: &'a mut Cbor, name: &str) -> &'a mut Cbor {
    let mut fields = map.as_map_mut().unwrap().iter_mut();
    &mut fields.find(|(key, _)| key.as_text() == Some(name)).unwrap().1
}

fn integer(value: &Cbor) -> u32 {
    value.as_integer().unwrap().try_into().unwrap()
}

/// Saves `default`, and has `edit` see and change the CPU in its state file.
fn save_with_cpu<T>(vmm: &Vmm, edit: impl FnOnce(&mut Cbor) -> T) -> T {
    save(vmm, vmm.folder());
    let path = vmm.folder().join("state.snap");
    let old = fs::read(&path).unwrap();
    let mut body: Cbor = ciborium::from_reader(&old[HEADER..]).unwrap();
    let seen = edit(field(field(&mut body, "state"), "cpu"));
    let mut new = Vec::new();
    ciborium::into_writer(&body, &mut new).unwrap();
    let checksum = crc32fast::hash(&new).to_le_bytes();
    fs::remove_file(&path).unwrap();
    fs::write(path, [&old[..12], &checksum, &new.len().to_le_bytes(), &new].concat()).unwrap();
    seen
}

/// One register of a leaf's first subleaf, from 0 for EAX to 3 for EDX.
fn register(cpu: &mut Cbor, number: u32, register: usize) -> &mut Cbor {
    let leaves = field(cpu, "cpuid").as_array_mut().unwrap();
    let index = leaves.iter_mut().position(|leaf| integer(field(leaf, "leaf")) == number);
    &mut field(&mut leaves[index.unwrap()], "registers").as_array_mut().unwrap()[register]
}

#[test]
fn a_new_guest_sees_nothing_that_hosts_withdraw_or_that_its_baseline_lacks() {
    let seen = |baseline: &str| {
        let vmm = Vmm::probe().flag("--cpu-baseline", baseline).start();
        boot_default(&vmm);
        let words = [(7, 1), (7, 2), (0x4000_0001, 0)];
        save_with_cpu(&vmm, |cpu| words.map(|(leaf, index)| integer(register(cpu, leaf, index))))
    };
    let [ebx, ecx, paravirtual] = seen("host");
    assert_eq!(ebx & (1 << 4 | 1 << 11 | 1 << 14 | 1 << 18), 0, "TSX, MPX or RDSEED");
    assert_eq!(ecx & 1 << 5, 0, "WAITPKG");
    assert_eq!(paravirtual & 1 << 7, 0, "PV_UNHALT");
    assert_ne!(ebx, 0);

    let offered = Kvm::new().unwrap().get_supported_cpuid(256).unwrap();
    let has_sse42 = offered.as_slice().iter().any(|it| it.function == 1 && it.ecx & 1 << 20 != 0);
    if has_sse42 {
        assert_eq!(seen("x86-64-v2")[..2], [0, 0]);
    } else {
        let builder = Vmm::probe();
        let flags = ["--cpu-baseline", "x86-64-v2"];
        assert_fails(&run(builder.folder(), &flags, ""), 1, "lacks SSE4.2");
    }
}

#[test]
fn a_snapshot_that_saw_a_missing_feature_loads_only_if_the_operator_says_so() {
    let source = Vmm::probe().start();
    boot_default(&source).run("dirty 9 1 7");
    // No CPU has this bit.
    save_with_cpu(&source, |cpu| {
        let ecx = register(cpu, 7, 2);
        *ecx = (integer(ecx) | 1 << 15).into();
    });
    let strict = Vmm::probe().start();
    assert_400(try_load(&strict, source.folder(), true), "--allow-missing-cpu-features");
    let lenient = Vmm::probe().switch("--allow-missing-cpu-features").start();
    assert_eq!(ask(&try_load(&lenient, source.folder(), true).unwrap(), "state"), 7);
}

#[test]
fn a_guest_keeps_the_rate_of_its_tsc_where_kvm_can_scale_it_and_is_refused_elsewhere() {
    let source = Vmm::probe().start();
    let original = boot_default(&source);
    save_with_cpu(&source, |cpu| {
        let rate = field(cpu, "tsc_khz");
        *rate = (integer(rate) / 2).into();
    });
    let vmm = Vmm::probe().start();
    let loaded = try_load(&vmm, source.folder(), true);
    if !Kvm::new().unwrap().check_extension(Cap::TscControl) {
        return assert_400(loaded, "cannot be scaled");
    }
    let slow = loaded.unwrap();
    let outer_start = ask(&original, "tsc");
    let inner_start = ask(&slow, "tsc");
    slow.checkpoint();
    slow.rollback();
    let inner = ask(&slow, "sleep 200000000; tsc") - inner_start;
    let outer = ask(&original, "tsc") - outer_start;
    assert!((200_000_000..=outer / 2).contains(&inner), "{inner} cycles in {outer}");
}

#[test]
fn flintlocks_boot_timer_and_firecrackers_static_templates_are_taken() {
    let vmm = Vmm::probe().switch("--boot-timer").start();
    configure_default(&vmm);
    let is_intel = fs::read_to_string("/proc/cpuinfo").unwrap().contains("GenuineIntel");
    let template = if is_intel { "T2" } else { "T2A" };
    vmm.request("PATCH", "/machine-config", json!({"cpu_template": template}));
    assert_eq!(vmm.get("/machine-config")["cpu_template"], template);
    assert_eq!(start_default(&vmm).run("echo up"), "up");
    let haswell = 0x0003_06f2;
    assert_eq!(save_with_cpu(&vmm, |cpu| integer(register(cpu, 1, 0))), haswell);
}
