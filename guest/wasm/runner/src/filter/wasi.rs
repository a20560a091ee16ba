//! The part of WASI preview 1 that a filter has: three streams, arguments, an environment and exit.

use std::io::{Cursor, Read};
use std::ops::Range;

use coppice_wasm_wire::Request;
use wasmtime::error::Context;
use wasmtime::{Caller, Engine, Linker, Memory, Result, ensure};
use wasmtime_wasi::I32Exit;
use wasmtime_wasi::p1::types::{Errno, Rights};

use crate::host::{Allowance, Output};
use crate::leash::Leash;

const WASI: &str = "wasi_snapshot_preview1";
/// As Linux's `IOV_MAX`. The rest is left for the tool's next read or write.
const MAX_BUFFERS: u32 = 1024;

pub struct Io {
    pub allowance: Allowance,
    call: Option<Call>,
}

struct Call {
    memory: Memory,
    args: Vec<String>,
    env: Vec<String>,
    input: Cursor<Vec<u8>>,
    output: Output,
    open: [bool; 3],
    leash: Leash,
}

impl Io {
    pub fn new(allowance: Allowance) -> Self {
        Self { allowance, call: None }
    }

    pub fn begin(
        &mut self,
        Request { tool, mut args, grants, input, .. }: Request,
        output: &Output,
        leash: &Leash,
        memory: Memory,
        allowance: Allowance,
    ) {
        args.insert(0, tool);
        let env = grants.env.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let input = Cursor::new(input);
        let output = output.clone();
        let leash = leash.clone();
        let call = Call { memory, args, env, input, output, open: [true; 3], leash };
        *self = Self { allowance, call: Some(call) };
    }

    pub fn end(&mut self) {
        self.call = None;
    }

    pub fn must_stop(&self) -> bool {
        self.call.as_ref().is_some_and(|call| call.leash.is_taut())
    }
}

/// A tool's memory. An address outside it is a trap, as in Wasmtime's own WASI.
struct Guest<'a>(&'a mut [u8]);

impl Guest<'_> {
    fn at(&mut self, Range { start, end }: Range<u64>) -> Result<&mut [u8]> {
        self.0.get_mut(start as usize..end as usize).context("a pointer is out of bounds")
    }

    fn put(&mut self, at: impl Into<u64>, bytes: &[u8]) -> Result<()> {
        let at = at.into();
        self.at(at..at + bytes.len() as u64).map(|to| to.copy_from_slice(bytes))
    }

    fn word(&mut self, at: u64) -> Result<u64> {
        Ok(u32::from_le_bytes(<[u8; 4]>::try_from(&*self.at(at..at + 4)?)?).into())
    }

    /// Shows `transfer` each buffer of a list, and puts the sum of what it returns at `out`.
    fn transfer(
        &mut self,
        (list, count, out): (u32, u32, u32),
        mut transfer: impl FnMut(&mut [u8]) -> Result<usize>,
    ) -> Result<Errno> {
        let mut total = 0;
        for entry in (u64::from(list)..).step_by(8).take(count.min(MAX_BUFFERS) as usize) {
            let start = self.word(entry)?;
            let len = self.word(entry + 4)?;
            total += transfer(self.at(start..start + len)?)?;
        }
        self.put(out, &(total as u32).to_le_bytes()).map(|()| Errno::Success)
    }

    fn put_sizes(&mut self, strings: &[String], count: u32, bytes: u32) -> Result<Errno> {
        let total: usize = strings.iter().map(|string| string.len() + 1).sum();
        self.put(count, &(strings.len() as u32).to_le_bytes())?;
        self.put(bytes, &(total as u32).to_le_bytes()).map(|()| Errno::Success)
    }

    fn put_strings(&mut self, strings: &[String], pointers: u32, text: u32) -> Result<Errno> {
        let mut text = u64::from(text);
        for (pointer, string) in (u64::from(pointers)..).step_by(4).zip(strings) {
            self.put(pointer, &(text as u32).to_le_bytes())?;
            self.put(text, &[string.as_bytes(), &[0]].concat())?;
            text += string.len() as u64 + 1;
        }
        Ok(Errno::Success)
    }
}

fn serve(
    mut caller: Caller<'_, Io>,
    function: impl FnOnce(&mut Call, &mut Guest) -> Result<Errno>,
) -> Result<i32> {
    let memory = caller.data().call.as_ref().context("no call is under way")?.memory;
    let (memory, io) = memory.data_and_store_mut(&mut caller);
    Ok(function(io.call.as_mut().context("no call is under way")?, &mut Guest(memory))? as i32)
}

/// As [`serve`], for a function of a descriptor, which must be an open one of the three.
fn serve_stream(
    caller: Caller<'_, Io>,
    descriptor: u32,
    function: impl FnOnce(usize, &mut Call, &mut Guest) -> Result<Errno>,
) -> Result<i32> {
    serve(caller, |call, guest| match call.open.get(descriptor as usize) {
        Some(true) => function(descriptor as usize, call, guest),
        _ => Ok(Errno::Badf),
    })
}

pub fn linker(engine: &Engine) -> Result<Linker<Io>> {
    type Tool<'a> = Caller<'a, Io>;
    let mut linker = Linker::new(engine);
    linker.func_wrap(WASI, "fd_read", |tool: Tool, fd, list, count, out| {
        serve_stream(tool, fd, |stream, call, guest| match stream {
            0 => guest.transfer((list, count, out), |buffer| Ok(call.input.read(buffer)?)),
            _ => Ok(Errno::Badf),
        })
    })?;
    linker.func_wrap(WASI, "fd_write", |tool: Tool, fd, list, count, out| {
        serve_stream(tool, fd, |stream, call, guest| match stream {
            0 => Ok(Errno::Badf),
            _ => guest.transfer((list, count, out), |buffer| {
                call.output.append(stream - 1, buffer).map(|()| buffer.len())
            }),
        })
    })?;
    linker.func_wrap(WASI, "fd_close", |tool: Tool, fd| {
        serve_stream(tool, fd, |stream, call, _| {
            call.open[stream] = false;
            Ok(Errno::Success)
        })
    })?;
    linker.func_wrap(WASI, "fd_seek", |tool: Tool, fd, _: i64, _: u32, _: u32| {
        serve_stream(tool, fd, |_, _, _| Ok(Errno::Spipe))
    })?;
    linker.func_wrap(WASI, "fd_fdstat_get", |tool: Tool, fd, out: u32| {
        serve_stream(tool, fd, |stream, _, guest| {
            let rights = if stream == 0 { Rights::FD_READ } else { Rights::FD_WRITE }.bits();
            // Of no known type, and with no flags.
            let status = [0, rights, rights].map(u64::to_le_bytes);
            guest.put(out, status.as_flattened()).map(|()| Errno::Success)
        })
    })?;
    linker.func_wrap(WASI, "args_sizes_get", |tool: Tool, count, bytes| {
        serve(tool, |call, guest| guest.put_sizes(&call.args, count, bytes))
    })?;
    linker.func_wrap(WASI, "args_get", |tool: Tool, pointers, text| {
        serve(tool, |call, guest| guest.put_strings(&call.args, pointers, text))
    })?;
    linker.func_wrap(WASI, "environ_sizes_get", |tool: Tool, count, bytes| {
        serve(tool, |call, guest| guest.put_sizes(&call.env, count, bytes))
    })?;
    linker.func_wrap(WASI, "environ_get", |tool: Tool, pointers, text| {
        serve(tool, |call, guest| guest.put_strings(&call.env, pointers, text))
    })?;
    linker.func_wrap(WASI, "proc_exit", |code: i32| -> Result<()> {
        ensure!((0..126).contains(&code), "its exit status is not from 0 to 125");
        Err(I32Exit(code).into())
    })?;
    Ok(linker)
}
