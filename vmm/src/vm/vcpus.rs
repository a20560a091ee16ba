//! The threads that run a VM's vCPUs, and how they are stopped.

use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Once, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use kvm_ioctls::{VcpuExit, VcpuFd};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Board;
use super::board::Stop;
use super::guest_time::VcpuClock;
use crate::error::{Result, host};
use crate::threads::Role;

const SPIN: Duration = Duration::from_micros(200);

/// A VM's vCPUs, each with a thread that holds its lock for as long as it runs.
pub struct Vcpus {
    throttle: Arc<Throttle>,
    threads: Vec<JoinHandle<()>>,
}

/// Tells the threads whether to run.
pub struct Throttle {
    vcpus: Vec<Vcpu>,
    order: Mutex<Order>,
    changed: Condvar,
    /// Why the guest must never run again.
    ruin: OnceLock<String>,
}

enum Order {
    Wait,
    Run(Arc<Board>),
    Exit,
}

struct Vcpu {
    fd: Mutex<VcpuFd>,
    /// The address of `immediate_exit` in the page that KVM shares with us.
    immediate_exit: usize,
    thread: OnceLock<libc::pthread_t>,
    clock: VcpuClock,
}

impl Vcpus {
    /// Starts the threads, which wait.
    pub fn spawn(fds: Vec<VcpuFd>) -> Result<Self> {
        install_kick_handler();
        let vcpus = fds.into_iter().map(|mut fd| Vcpu {
            immediate_exit: (&raw mut fd.get_kvm_run().immediate_exit).expose_provenance(),
            fd: Mutex::new(fd),
            thread: OnceLock::new(),
            clock: VcpuClock::default(),
        });
        let throttle = Throttle {
            vcpus: vcpus.collect(),
            order: Order::Wait.into(),
            changed: Condvar::new(),
            ruin: OnceLock::new(),
        };
        let mut this = Self { throttle: Arc::new(throttle), threads: Vec::new() };
        for (index, vcpu) in this.throttle.vcpus.iter().enumerate() {
            let throttle = this.throttle.clone();
            let thread = Role::Vcpu
                .spawn(&format!("vcpu{index}"), move || throttle.serve(index))
                .map_err(host("start a vCPU's thread"))?;
            vcpu.thread.get_or_init(|| thread.as_pthread_t());
            this.threads.push(thread);
        }
        Ok(this)
    }

    pub fn throttle(&self) -> Arc<Throttle> {
        self.throttle.clone()
    }

    /// Returns once every vCPU is out of the guest, with no exit half done.
    pub fn stop(&self) -> Vec<MutexGuard<'_, VcpuFd>> {
        self.throttle.close();
        // A vCPU is out sooner than this thread could be put to sleep and woken.
        let since = Instant::now();
        while self.throttle.vcpus.iter().any(|vcpu| vcpu.fd.is_locked()) && since.elapsed() < SPIN {
            std::thread::yield_now();
        }
        self.throttle.vcpus.iter().map(|vcpu| vcpu.fd.lock()).collect()
    }
}

impl Drop for Vcpus {
    fn drop(&mut self) {
        self.throttle.close();
        *self.throttle.order.lock() = Order::Exit;
        self.throttle.changed.notify_all();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

impl Throttle {
    /// Lets the vCPUs run.
    pub fn open(&self, board: Arc<Board>) {
        let mut order = self.order.lock();
        if matches!(*order, Order::Wait) {
            self.vcpus.iter().for_each(|vcpu| vcpu.set_immediate_exit(self.ruined().is_some()));
            *order = Order::Run(board);
            self.changed.notify_all();
        }
    }

    /// Asks the vCPUs to stop, without waiting.
    ///
    /// The signal ends a `KVM_RUN` under way, and the flag one that is about to start. With the
    /// flag set, `KVM_RUN` still completes the port or MMIO access that it last returned for.
    pub fn close(&self) {
        let mut order = self.order.lock();
        if !matches!(*order, Order::Run(_)) {
            return;
        }
        *order = Order::Wait;
        for vcpu in &self.vcpus {
            vcpu.set_immediate_exit(true);
            vcpu.kick(&order);
        }
    }

    /// The least time that any of the vCPUs has had, while somebody was asking.
    pub fn guest_time(&self, time_scale: u32) -> Duration {
        let read = |vcpu: &Vcpu| vcpu.clock.read(time_scale, || vcpu.kick(&self.order.lock()));
        self.vcpus.iter().map(read).min().unwrap_or_default()
    }

    /// Keeps the guest from taking another step, for good. It takes no lock that a thread waiting
    /// on the guest's memory could hold; the next to use the board stops that.
    pub fn ruin(&self, reason: String) {
        self.ruin.get_or_init(|| reason);
        self.close();
    }

    pub fn ruined(&self) -> Option<&str> {
        self.ruin.get().map(String::as_str)
    }

    fn serve(&self, index: usize) {
        unblock_kicks();
        self.warm_up(&self.vcpus[index]);
        while let Some(board) = self.wait_to_run() {
            let vcpu = &self.vcpus[index];
            run(&mut vcpu.fd.lock(), &board, &vcpu.clock);
            self.ruined().into_iter().for_each(|reason| board.fail(reason));
        }
    }

    /// A VM's first `KVM_RUN` starts a thread of KVM's own. This one does so and enters no guest.
    fn warm_up(&self, vcpu: &Vcpu) {
        // Others take these two in the other order, so the second is only tried.
        if let Order::Wait = &*self.order.lock()
            && let Some(mut fd) = vcpu.fd.try_lock()
        {
            vcpu.set_immediate_exit(true);
            let _ = fd.run();
        }
    }

    fn wait_to_run(&self) -> Option<Arc<Board>> {
        let mut order = self.order.lock();
        loop {
            match &*order {
                Order::Wait => self.changed.wait(&mut order),
                Order::Run(board) => return Some(board.clone()),
                Order::Exit => return None,
            }
        }
    }
}

impl Vcpu {
    /// Ends a `KVM_RUN` that is under way.
    fn kick(&self, order: &MutexGuard<'_, Order>) {
        if let Some(&thread) = self.thread.get().filter(|_| !matches!(**order, Order::Exit)) {
            // SAFETY: threads end only on `Order::Exit`, which the lock keeps from being given.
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
fn run(vcpu: &mut VcpuFd, board: &Board, clock: &VcpuClock) {
    loop {
        clock.answer();
        match vcpu.run() {
            Ok(VcpuExit::IoIn(port, data)) => board.port_read(port, data),
            Ok(VcpuExit::IoOut(port, data)) => board.port_write(port, data),
            Ok(VcpuExit::MmioRead(address, data)) => board.mmio_read(address, data),
            Ok(VcpuExit::MmioWrite(address, data)) => board.mmio_write(address, data),
            Ok(VcpuExit::Shutdown) => {
                board.stop(Stop::orderly("the guest crashed with a triple fault"))
            }
            Ok(exit) => board.stop(Stop::failed(format!("KVM cannot run the guest on: {exit:?}"))),
            // A secondary vCPU has just been started, or KVM cannot start a thread of its own yet. It
            // says that before it looks whether to stop, so the order has to be looked at instead.
            Err(error) if error.errno() == libc::EAGAIN => return std::thread::sleep(SPIN),
            Err(error) if error.errno() == libc::EINTR => return,
            Err(error) if error.errno() == libc::EFAULT => {
                let why = "the host could not supply a page of the guest's memory: its memory file \
                           may have been cut short, or be on a tmpfs that is full";
                return board.stop(Stop::failed(why));
            }
            Err(error) => return board.stop(Stop::failed(format!("KVM_RUN failed: {error}"))),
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
