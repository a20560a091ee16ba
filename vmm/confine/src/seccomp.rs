//! Building a seccomp filter from lists of system calls.

use std::collections::BTreeMap;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, TargetArch, sock_filter,
};
use syscalls::Sysno;

use crate::error::{Error, failed};

/// The flags with which the C library's `clone` makes a thread.
pub const THREAD_FLAGS: i32 = libc::CLONE_VM
    | libc::CLONE_FS
    | libc::CLONE_FILES
    | libc::CLONE_SIGHAND
    | libc::CLONE_THREAD
    | libc::CLONE_SYSVSEM
    | libc::CLONE_SETTLS
    | libc::CLONE_PARENT_SETTID
    | libc::CLONE_CHILD_CLEARTID;

/// A test of the low half of one of a call's arguments.
#[derive(Clone, Copy, Debug)]
pub struct Argument {
    index: u8,
    mask: i32,
    value: i32,
}

/// The system calls that a thread may make.
#[derive(Debug, Default)]
pub struct Filter {
    always: Vec<Sysno>,
    /// Each is allowed when all of its tests pass.
    sometimes: Vec<(Sysno, Vec<Argument>)>,
    declined: Vec<sock_filter>,
}

/// A compiled [`Filter`].
pub struct Program(BpfProgram);

impl Argument {
    /// It has this value.
    pub fn is(index: u8, value: i32) -> Self {
        Self::masked(index, -1, value)
    }

    /// It has none of these flags.
    pub fn lacks(index: u8, flags: i32) -> Self {
        Self::masked(index, flags, 0)
    }

    /// Those of its bits that are in `mask` have this value.
    pub fn masked(index: u8, mask: i32, value: i32) -> Self {
        Self { index, mask, value }
    }

    fn condition(self) -> Result<SeccompCondition, BackendError> {
        let test = match self.mask {
            -1 => SeccompCmpOp::Eq,
            mask => SeccompCmpOp::MaskedEq(mask.cast_unsigned().into()),
        };
        let value = self.value.cast_unsigned().into();
        SeccompCondition::new(self.index, SeccompCmpArgLen::Dword, test, value)
    }
}

impl Filter {
    /// Allows these calls, whatever their arguments.
    pub fn allow(&mut self, calls: &[Sysno]) {
        self.always.extend(calls);
    }

    /// Allows a call whose arguments pass all of these tests.
    pub fn allow_if(&mut self, call: Sysno, tests: &[Argument]) {
        self.sometimes.push((call, tests.into()));
    }

    /// Allows a call whose argument number `index` has one of these values.
    pub fn allow_values(&mut self, call: Sysno, index: u8, values: &[i32]) {
        for &value in values {
            self.allow_if(call, &[Argument::is(index, value)]);
        }
    }

    /// Allows the ioctls with these types and numbers, whatever the size of their argument.
    pub fn allow_ioctls(&mut self, requests: &[u16]) {
        for &request in requests {
            self.allow_if(Sysno::ioctl, &[Argument::masked(1, 0xffff, request.into())]);
        }
    }

    /// Has a call fail with `errno`, if the argument with this index has this value, or always.
    ///
    /// seccompiler has one answer for all that it does not allow, so this goes ahead of its program.
    /// It can only refuse, and so needs no check of the architecture.
    pub fn decline(&mut self, call: Sysno, only_if: Option<(usize, i32)>, errno: i32) {
        let instruction = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
        let load = |offset: usize| instruction(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0);
        let unless_equal_skip = |value: i32, count: usize| {
            instruction(BPF_JMP | BPF_JEQ | BPF_K, value.cast_unsigned(), count as u8)
        };

        let mut rest = Vec::new();
        if let Some((index, value)) = only_if {
            let offset = std::mem::offset_of!(libc::seccomp_data, args) + 8 * index;
            rest.extend([load(offset), unless_equal_skip(value, 1)]);
        }
        let refusal = SeccompAction::Errno(errno.cast_unsigned());
        rest.push(instruction(BPF_RET | BPF_K, refusal.into(), 0));
        let number = std::mem::offset_of!(libc::seccomp_data, nr);
        self.declined.extend([load(number), unless_equal_skip(call.id(), rest.len())]);
        self.declined.extend(rest);
    }

    /// Compiles it so that any other call raises `SIGSYS`.
    pub fn or_trap(self) -> Result<Program, Error> {
        self.compile(SeccompAction::Trap).map_err(failed("compile a seccomp filter"))
    }

    /// Compiles it so that any other call fails with `errno`.
    pub fn or_fail_with(self, errno: i32) -> Result<Program, Error> {
        let otherwise = SeccompAction::Errno(errno.cast_unsigned());
        self.compile(otherwise).map_err(failed("compile a seccomp filter"))
    }

    fn compile(self, otherwise: SeccompAction) -> Result<Program, BackendError> {
        let mut rules = BTreeMap::<i64, Vec<SeccompRule>>::new();
        for (call, tests) in self.sometimes {
            let conditions =
                tests.into_iter().map(Argument::condition).collect::<Result<_, _>>()?;
            rules.entry(call.id().into()).or_default().push(SeccompRule::new(conditions)?);
        }
        for call in self.always {
            rules.insert(call.id().into(), Vec::new());
        }
        let filter =
            SeccompFilter::new(rules, otherwise, SeccompAction::Allow, TargetArch::x86_64)?;
        Ok(Program([self.declined, BpfProgram::try_from(filter)?].concat()))
    }
}

impl Program {
    /// Adds it to this thread's filters, which every later thread of its inherits.
    pub fn apply(&self) -> Result<(), Error> {
        seccompiler::apply_filter(&self.0).map_err(failed("apply a seccomp filter"))
    }

    /// The same for every thread of this process.
    pub fn apply_to_all_threads(&self) -> Result<(), Error> {
        seccompiler::apply_filter_all_threads(&self.0).map_err(failed("apply a seccomp filter"))
    }
}
