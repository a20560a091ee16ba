//! Compiling the lists, and applying them.
//!
//! A thread inherits its parent's filters and can only add to them. So the process gets the list of
//! `Control` once, which costs such threads nothing to start, and a thread that faces a guest adds
//! its own narrower list before it does anything else.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, TargetArch, apply_filter, sock_filter,
};

use super::lists::{self, Allow, Decline};
use super::violation;
use crate::error::{Result, host};
use crate::threads::Role;

static NARROWER: OnceLock<[(Role, BpfProgram); 2]> = OnceLock::new();

/// Filters this thread as `Control`, and has [`narrow_to`] take effect.
pub fn install() -> Result<()> {
    let program = |role| compile(role).map_err(host("compile a seccomp filter"));
    let narrower = [(Role::Vcpu, program(Role::Vcpu)?), (Role::Device, program(Role::Device)?)];
    // The first use looks for the vDSO, by calls that no thread needs otherwise.
    let _ = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    violation::report_and_exit_on_sigsys().map_err(host("handle SIGSYS"))?;
    apply_filter(&program(Role::Control)?).map_err(host("apply a seccomp filter"))?;
    NARROWER.get_or_init(|| narrower);
    Ok(())
}

/// Holds a new thread to its role, if the process is filtered. No guest is served by a thread that
/// could not be, so failing ends the process.
pub fn narrow_to(role: Role) {
    let found = NARROWER.get().into_iter().flatten().find(|(listed, _)| *listed == role);
    if let Some(Err(error)) = found.map(|(_, program)| apply_filter(program)) {
        violation::exit(format_args!("cannot apply a thread's seccomp filter: {error}"));
    }
}

fn compile(role: Role) -> Result<BpfProgram, BackendError> {
    let (mut always, mut rules) = (Vec::new(), BTreeMap::<i64, Vec<SeccompRule>>::new());
    for allow in lists::allowed(role) {
        match allow {
            Allow::Always(calls) => always.extend(calls),
            Allow::When { call, argument, mask, one_of } => {
                for value in one_of {
                    let test = match mask {
                        u32::MAX => SeccompCmpOp::Eq,
                        _ => SeccompCmpOp::MaskedEq(mask.into()),
                    };
                    let condition = SeccompCondition::new(
                        argument,
                        SeccompCmpArgLen::Dword,
                        test,
                        value.into(),
                    );
                    let rule = SeccompRule::new(vec![condition?])?;
                    rules.entry(call.id().into()).or_default().push(rule);
                }
            }
        }
    }
    rules.extend(always.into_iter().map(|call: syscalls::Sysno| (call.id().into(), Vec::new())));
    let filter =
        SeccompFilter::new(rules, SeccompAction::Trap, SeccompAction::Allow, TargetArch::x86_64)?;
    let declines = lists::declined(role).iter().flat_map(decline);
    Ok(declines.chain(BpfProgram::try_from(filter)?).collect())
}

/// seccompiler has one answer for all that it does not allow, so this goes ahead of its program.
/// It can only refuse, and so needs no check of the architecture.
fn decline(&Decline { call, only_if, errno }: &Decline) -> Vec<sock_filter> {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
    let instruction = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let load = |offset: usize| instruction(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0);
    let unless_equal_skip = |value: i32, count: usize| {
        instruction(BPF_JMP | BPF_JEQ | BPF_K, value.cast_unsigned(), count as u8)
    };

    let mut rest = Vec::new();
    if let Some((argument, value)) = only_if {
        let offset = std::mem::offset_of!(libc::seccomp_data, args) + 8 * argument;
        rest.extend([load(offset), unless_equal_skip(value, 1)]);
    }
    rest.push(instruction(BPF_RET | BPF_K, SeccompAction::Errno(errno.cast_unsigned()).into(), 0));
    let number = std::mem::offset_of!(libc::seccomp_data, nr);
    [vec![load(number), unless_equal_skip(call.id(), rest.len())], rest].concat()
}
