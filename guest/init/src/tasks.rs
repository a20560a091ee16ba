//! Every call that init knows of, and the requests that add one or look for one.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use coppice_protocol::{Exec, Process, Reply, Setting, Start, Task};
use rustix::io::Errno;

use crate::call::Call;
use crate::cgroup::Cgroups;
use crate::channel::{Channel, Key};
use crate::client::Client;
use crate::clock::after;
use crate::exchange::Exchange;
use crate::service::{Name, Service};
use crate::strays::Strays;

/// Each may keep some output in init's memory, so there are only so many.
const MAX_BACKGROUND: usize = 64;
const MAX_SERVICES: usize = 32;
/// All logs together take at most one in so many parts of RAM.
const LOGS_SHARE: u64 = 16;

pub struct Tasks {
    /// Oldest first.
    pub calls: Vec<Call>,
    last_id: u64,
    cgroups: Cgroups,
    /// With a kernel that cannot tell, there may always be some.
    strays: Option<Strays>,
    null: File,
    log_budget: usize,
    frozen: bool,
    /// Whether there are processes to freeze, as the monitor last heard.
    announced: Option<bool>,
}

impl Tasks {
    pub fn set_up() -> Result<Self> {
        Ok(Self {
            calls: Vec::new(),
            last_id: 0,
            cgroups: Cgroups::set_up().context("cannot set up cgroups")?,
            strays: Strays::watch().ok(),
            log_budget: (rustix::system::sysinfo().totalram / LOGS_SHARE) as usize,
            frozen: false,
            announced: None,
            null: File::open("/dev/null").context("cannot open /dev/null")?,
        })
    }

    pub fn start(&mut self, key: Key, start: Start, channel: &mut Channel) -> Result<()> {
        let client = |output_limit| Client::new(key, output_limit, start.window);
        let id = match start.task {
            Task::Run(exec, setting) => {
                return self.run(&exec, &setting, client(exec.output_limit), channel);
            }
            Task::RunNamed(exec, setting, name) => {
                self.free_name(&name, channel)?;
                self.run(&exec, &setting, client(exec.output_limit), channel)?;
                self.calls.last_mut().into_iter().for_each(|call| call.name = Some(name.clone()));
                return Ok(());
            }
            Task::List => {
                let all: Vec<_> = self.calls.iter().filter_map(Call::process).collect();
                client(u64::MAX).conclude(&Process::pack_all(&all), channel);
                return Ok(());
            }
            Task::Attach { .. } => bail!("this init has `Follow` in place of `Attach`"),
            Task::Follow { process, .. } | Task::Signal { process, .. } | Task::Remove(process) => {
                process
            }
        };
        let found = self.calls.iter_mut().find(|call| call.id == id && call.process().is_some());
        match (found, start.task) {
            (None, _) => {
                channel.send(key, Reply::Unknown);
                return Ok(());
            }
            (Some(call), Task::Follow { offsets, timeout_ms, output_limit, .. }) => {
                return call.attach(client(output_limit), offsets, after(timeout_ms));
            }
            (Some(call), Task::Signal { signal, .. }) => call.signal(signal),
            (Some(call), _) => {
                call.signal(libc::SIGKILL as u8);
                remove(call, channel);
            }
        }
        client(0).conclude(&[], channel);
        Ok(())
    }

    /// Moves every call on, and drops those of which nothing is left.
    pub fn advance(&mut self, channel: &mut Channel) {
        // The monitor may take a snapshot as soon as it hears of a call's end.
        self.announce(channel);
        if self.calls.iter().any(Call::is_ending) {
            self.calls.iter_mut().for_each(|call| call.settle_logs(channel));
        }
        self.calls.iter_mut().for_each(|call| call.advance(channel));
        for index in 0..self.calls.len() {
            if let Some((id, socket)) = self.calls[index].free_connection() {
                let service = self.calls.iter_mut().find(|call| call.id == id);
                if let Some(service) = service.and_then(Call::as_service_mut) {
                    service.spare = Some(socket);
                }
            }
            if let Some(fate) = self.calls[index].fate(&self.calls) {
                self.calls[index].meet(fate, channel);
            }
        }
        for cgroup in self.calls.iter_mut().filter_map(Call::take_spent_cgroup) {
            self.cgroups.retire(cgroup);
        }
        self.calls.retain(|call| !call.is_gone());
        self.keep_logs_in_budget();
        self.cgroups.tidy(!self.calls.iter().any(Call::is_awaited));
        self.announce(channel);
    }

    /// When [`Self::advance`] is due, if nothing happens.
    pub fn deadline(&self) -> Option<Instant> {
        self.calls.iter().filter_map(Call::deadline).chain(self.cgroups.deadline()).min()
    }

    pub fn freeze(&mut self, key: Key, channel: &mut Channel) {
        let called: Vec<_> = self.calls.iter().filter_map(Call::connected_to).collect();
        for call in &mut self.calls {
            call.freeze(called.contains(&call.id));
            call.settle_logs(channel);
        }
        self.strays.iter_mut().for_each(|strays| strays.freeze(self.cgroups.in_use()));
        self.frozen = true;
        self.announce(channel);
        channel.send(key, Reply::Frozen);
    }

    pub fn thaw(&mut self) {
        self.calls.iter_mut().for_each(Call::thaw);
        self.strays.iter_mut().for_each(Strays::thaw);
        self.frozen = false;
    }

    fn announce(&mut self, channel: &mut Channel) {
        // In this order, a process that is leaving its cgroup is seen on one side or the other.
        let any = self.frozen
            || self.calls.iter().any(Call::runs_unseen)
            || self.strays.as_mut().is_none_or(|strays| strays.may_exist(self.cgroups.in_use()));
        if self.announced.replace(any) != Some(any) {
            channel.send(Key::default(), Reply::Processes(any));
        }
    }

    /// The longest logs pay for it.
    fn keep_logs_in_budget(&mut self) {
        let mut kept = self.log_budget;
        while kept > 0 && self.calls.iter().map(Call::logged_bytes).sum::<usize>() > self.log_budget
        {
            kept = kept / 4 * 3;
            self.calls.iter_mut().for_each(|call| call.trim_logs(kept));
        }
    }

    fn run(
        &mut self,
        exec: &Exec,
        setting: &Setting,
        client: Client,
        channel: &mut Channel,
    ) -> Result<()> {
        let id = self.next_id();
        let call = if let Some(name) = Name::of(exec)? {
            ensure!(
                *setting == Setting::default(),
                "a call to a service has no terminal or limits, and cannot be in the background"
            );
            // An interpreter tells by the epoch that it has been restored.
            let epoch = client.key().epoch.to_le_bytes();
            let preface = if name.is_interpreter() { &epoch[..] } else { &[] };
            let exchange = name.keeps_connections().then(Exchange::default);
            let link = self.connect(name).context("cannot reach the service")?;
            Call::connection(id, exec, client, link, preface, exchange)?
        } else {
            if setting.background {
                self.make_room(channel)?;
            }
            Call::program(id, exec, setting, client, &mut self.cgroups, self.null.as_fd())?
        };
        self.calls.push(call);
        Ok(())
    }

    /// Returns the service's id too. It is started if need be.
    fn connect(&mut self, name: Name) -> Result<(u64, OwnedFd)> {
        for call in &mut self.calls {
            match call.as_service_mut().filter(|service| service.name == name).map(Service::connect)
            {
                None => {}
                // It is dying, or no longer listens.
                Some(Err(Errno::CONNREFUSED)) => call.kill(),
                Some(socket) => return Ok((call.id, socket?)),
            }
        }
        let running = self.calls.iter().filter_map(Call::as_service).count();
        ensure!(running < MAX_SERVICES, "{MAX_SERVICES} services are running already");
        let (mut service, listener) = Service::listen(name)?;
        // Connected first, so that even a service that dies at once does so under this call.
        let id = self.next_id();
        let socket = service.connect()?;
        self.calls.push(Call::service(id, service, listener.as_fd(), &self.cgroups)?);
        Ok((id, socket))
    }

    /// For one more background process, at the cost of the oldest that is over.
    fn make_room(&mut self, channel: &mut Channel) -> Result<()> {
        let background = self.calls.iter_mut().filter(|call| call.is_background());
        let background: Vec<_> = background.collect();
        if background.len() >= MAX_BACKGROUND {
            let over = background.into_iter().find(|call| call.is_over());
            let full = || format!("{MAX_BACKGROUND} background processes are running already");
            remove(over.with_context(full)?, channel);
        }
        Ok(())
    }

    /// Takes a name from a process that is over.
    fn free_name(&mut self, name: &str, channel: &mut Channel) -> Result<()> {
        if let Some(call) = self.calls.iter_mut().find(|call| call.name.as_deref() == Some(name)) {
            ensure!(call.is_over(), "a process named {name:?} is running already");
            remove(call, channel);
        }
        Ok(())
    }

    /// A restore takes the count back, and a client's old id must not come to mean another process.
    pub fn skip_ids(&mut self, now_ns: u64) {
        self.last_id = self.last_id.max(now_ns / 1000);
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}

fn remove(call: &mut Call, channel: &mut Channel) {
    call.remove();
    call.withdraw_copies(channel);
}
