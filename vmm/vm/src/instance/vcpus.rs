//! The threads that run a VM's vCPUs, and how they are stopped.

use std::io;
use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Once, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use coppice_api::{Result, host};
use coppice_confine::monitor::Role;
use coppice_snapshot::linger::{give_way, linger};
use kvm_ioctls::{VcpuExit, VcpuFd};
use parking_lot::{Mutex, MutexGuard};

use super::bell::Bell;
use super::guest_time::VcpuClock;

/// How long a vCPU waits for a KVM that is not ready for it.
const RETRY: Duration = Duration::from_micros(200);

/// What serves a vCPU whenever it leaves the guest.
pub trait ExitHandler: Send + Sync {
    fn port_read(&self, port: u16, data: &mut [u8]);
    fn port_write(&self, port: u16, data: &[u8]);
    fn mmio_read(&self, address: u64, data: &mut [u8]);
    fn mmio_write(&self, address: u64, data: &[u8]);
    fn stop(&self, stop: Stop);
}

/// Why a guest no longer runs.
pub struct Stop {
    pub reason: String,
    pub failed: bool,
}

impl Stop {
    /// It reset the machine or turned it off.
    pub fn orderly(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), failed: false }
    }

    pub fn failed(reason: impl ToString) -> Self {
        Self { reason: reason.to_string(), failed: true }
    }
}

/// A VM's vCPUs, each with a thread that holds its lock for as long as it runs.
pub struct Vcpus {
    gate: Arc<VcpuGate>,
    threads: Vec<JoinHandle<()>>,
}

/// Tells the threads whether to run.
pub struct VcpuGate {
    vcpus: Vec<Vcpu>,
    command: Mutex<Command>,
    /// Why the guest must never run again.
    poison: OnceLock<String>,
}

enum Command {
    Wait,
    Run(Arc<dyn ExitHandler>),
    Exit,
}

struct Vcpu {
    fd: Mutex<VcpuFd>,
    /// The address of `immediate_exit` in the page that KVM shares with us.
    immediate_exit: usize,
    thread: OnceLock<libc::pthread_t>,
    clock: VcpuClock,
    bell: Bell,
}

impl Vcpus {
    /// Starts the threads, which wait.
    pub fn spawn(fds: Vec<VcpuFd>) -> Result<Self> {
        install_kick_handler();
        let vcpus = fds.into_iter().map(|mut fd| {
            Ok(Vcpu {
                immediate_exit: (&raw mut fd.get_kvm_run().immediate_exit).expose_provenance(),
                fd: Mutex::new(fd),
                thread: OnceLock::new(),
                clock: VcpuClock::default(),
                bell: Bell::new()?,
            })
        });
        let gate = VcpuGate {
            vcpus: vcpus.collect::<io::Result<_>>().map_err(host("create a socket for a vCPU"))?,
            command: Command::Wait.into(),
            poison: OnceLock::new(),
        };
        let mut this = Self { gate: Arc::new(gate), threads: Vec::new() };
        for (index, vcpu) in this.gate.vcpus.iter().enumerate() {
            let gate = this.gate.clone();
            let thread = Role::Vcpu
                .spawn(&format!("vcpu{index}"), move || gate.serve(index))
                .map_err(host("start a vCPU's thread"))?;
            vcpu.thread.get_or_init(|| thread.as_pthread_t());
            this.threads.push(thread);
        }
        Ok(this)
    }

    pub fn gate(&self) -> Arc<VcpuGate> {
        self.gate.clone()
    }

    /// Returns once every vCPU is out of the guest, with no exit half done, or else at `deadline`.
    pub fn stop(&self, deadline: Instant) -> Option<Vec<MutexGuard<'_, VcpuFd>>> {
        self.gate.kick();
        linger(|| self.gate.vcpus.iter().all(|vcpu| !vcpu.fd.is_locked()).then_some(()));
        self.gate.vcpus.iter().map(|vcpu| vcpu.fd.try_lock_until(deadline)).collect()
    }
}

impl Drop for Vcpus {
    fn drop(&mut self) {
        self.gate.kick();
        *self.gate.command.lock() = Command::Exit;
        self.gate.vcpus.iter().for_each(|vcpu| vcpu.bell.ring());
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

impl VcpuGate {
    /// Lets the vCPUs run.
    pub fn resume(&self, bus: Arc<dyn ExitHandler>) {
        let mut command = self.command.lock();
        if matches!(*command, Command::Wait) {
            self.vcpus.iter().for_each(|vcpu| vcpu.set_immediate_exit(self.poisoned().is_some()));
            *command = Command::Run(bus);
            // Under the lock, so that a vCPU which takes this thread's core gives it back at once.
            self.vcpus.iter().for_each(|vcpu| vcpu.bell.ring());
        }
    }

    /// Asks the vCPUs to stop, without waiting.
    ///
    /// The signal ends a `KVM_RUN` under way, and the flag one that is about to start. With the
    /// flag set, `KVM_RUN` still completes the port or MMIO access that it last returned for.
    pub fn kick(&self) {
        let mut command = self.command.lock();
        if !matches!(*command, Command::Run(_)) {
            return;
        }
        *command = Command::Wait;
        for vcpu in &self.vcpus {
            vcpu.set_immediate_exit(true);
            vcpu.kick(&command);
        }
    }

    /// The least time that any of the vCPUs has had, while somebody was asking.
    pub fn guest_time(&self, time_scale: u32) -> Duration {
        let read = |vcpu: &Vcpu| vcpu.clock.read(time_scale, || vcpu.kick(&self.command.lock()));
        self.vcpus.iter().map(read).min().unwrap_or_default()
    }

    /// Keeps the guest from taking another step, for good. It takes no lock that a thread waiting
    /// on the guest's memory could hold; the next to use the bus stops the guest.
    pub fn poison(&self, reason: String) {
        self.poison.get_or_init(|| reason);
        self.kick();
    }

    pub fn poisoned(&self) -> Option<&str> {
        self.poison.get().map(String::as_str)
    }

    fn serve(&self, index: usize) {
        unblock_kicks();
        let vcpu = &self.vcpus[index];
        self.warm_up(vcpu);
        let mut is_first_run = true;
        while let Some(bus) = self.wait_to_run(vcpu) {
            // That run is long, and whoever is to answer for the VM's start may be waiting for this core.
            if std::mem::take(&mut is_first_run) {
                give_way();
            }
            run(&mut vcpu.fd.lock(), &*bus, &vcpu.clock);
            if let Some(reason) = self.poisoned() {
                bus.stop(Stop::failed(reason));
            }
        }
    }

    /// A VM's first `KVM_RUN` starts a thread of KVM's own. This one does so and enters no guest.
    fn warm_up(&self, vcpu: &Vcpu) {
        // Others take these two in the other order, so the second is only tried.
        if let Command::Wait = &*self.command.lock()
            && let Some(mut fd) = vcpu.fd.try_lock()
        {
            vcpu.set_immediate_exit(true);
            let _ = fd.run();
        }
    }

    fn wait_to_run(&self, vcpu: &Vcpu) -> Option<Arc<dyn ExitHandler>> {
        let mut command = self.command.lock();
        loop {
            match &*command {
                Command::Wait => MutexGuard::unlocked(&mut command, || vcpu.bell.wait()),
                Command::Run(bus) => return Some(bus.clone()),
                Command::Exit => return None,
            }
        }
    }
}

impl Vcpu {
    /// Ends a `KVM_RUN` that is under way.
    fn kick(&self, command: &MutexGuard<'_, Command>) {
        if let Some(&thread) = self.thread.get().filter(|_| !matches!(**command, Command::Exit)) {
            // SAFETY: threads end only on `Command::Exit`, which the lock keeps from being given.
            unsafe { libc::pthread_kill(thread, libc::SIGRTMIN()) };
        }
    }

    fn set_immediate_exit(&self, exit: bool) {
        let flag = std::ptr::with_exposed_provenance_mut(self.immediate_exit);
        // SAFETY: the page stays mapped for as long as `self.fd`, and this byte is only ever
        // written here, and read by the kernel.
        unsafe { AtomicU8::from_ptr(flag) }.store(exit.into(), Ordering::SeqCst);
    }
}

/// Runs the guest until interrupted.
fn run(vcpu: &mut VcpuFd, bus: &dyn ExitHandler, clock: &VcpuClock) {
    loop {
        clock.answer();
        match vcpu.run() {
            Ok(VcpuExit::IoIn(port, data)) => bus.port_read(port, data),
            Ok(VcpuExit::IoOut(port, data)) => bus.port_write(port, data),
            Ok(VcpuExit::MmioRead(address, data)) => bus.mmio_read(address, data),
            Ok(VcpuExit::MmioWrite(address, data)) => bus.mmio_write(address, data),
            Ok(VcpuExit::Shutdown) => {
                bus.stop(Stop::orderly("the guest crashed with a triple fault"))
            }
            Ok(exit) => bus.stop(Stop::failed(format!("KVM cannot run the guest on: {exit:?}"))),
            // A secondary vCPU has just been started, or KVM cannot start a thread of its own yet. It
            // says that before it looks whether to stop, so the order has to be looked at instead.
            Err(error) if error.errno() == libc::EAGAIN => return std::thread::sleep(RETRY),
            Err(error) if error.errno() == libc::EINTR => return,
            Err(error) if error.errno() == libc::EFAULT => {
                let why = "the host could not supply a page of the guest's memory: its memory file \
                           may have been cut short, or be on a tmpfs that is full";
                return bus.stop(Stop::failed(why));
            }
            Err(error) => return bus.stop(Stop::failed(format!("KVM_RUN failed: {error}"))),
        }
    }
}

/// The signal has only to arrive. `SA_RESTART` spares other system calls; `KVM_RUN` ignores it.
fn install_kick_handler() {
    extern "C" fn ignore(_: libc::c_int) {}
    static INSTALL: Once = Once::new();
    // SAFETY: zeros are a valid `sigaction`, and the handler does nothing.
    INSTALL.call_once(|| unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = ignore as *const () as usize;
        action.sa_flags = libc::SA_RESTART;
        libc::sigaction(libc::SIGRTMIN(), &action, std::ptr::null_mut());
    });
}

/// Whoever started us may have blocked every signal, and then no pause would end.
fn unblock_kicks() {
    // SAFETY: the set is initialised before it is used.
    unsafe {
        let mut kick = std::mem::zeroed();
        libc::sigemptyset(&raw mut kick);
        libc::sigaddset(&raw mut kick, libc::SIGRTMIN());
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &raw const kick, std::ptr::null_mut());
    }
}
