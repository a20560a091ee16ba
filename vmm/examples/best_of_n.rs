//! Tries several fixes from one state, side by side, and keeps the best.

use coppice_vmm::{Call, Config, Error, Image, Options, Sandbox, Tags, Tenant};

const FIXES: [&str; 3] = ["a * b", "a + b", "abs(a) + b"];
const SCORE: &str = "from calc import add
print(sum(add(a, b) == a + b for a, b in [(2, 2), (1, 3), (-1, 1)]))";

fn score(sandbox: &Sandbox, fix: &str) -> Result<u32, Error> {
    sandbox.exec(&Call::argv(["sed", "-i", &format!("s/a - b/{fix}/"), "calc.py"]))?;
    let passed = sandbox.exec(&Call::argv(["python3", "-c", SCORE]))?.stdout;
    Ok(String::from_utf8_lossy(&passed).trim().parse().unwrap_or(0))
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let tenant = Tenant::new(Config::default())?;
    let sandbox = tenant.create(&Image::named("default"), Options::default())?;
    sandbox.exec(&Call::shell("echo 'def add(a, b): return a - b' > calc.py"))?;

    let forks = sandbox.fork(FIXES.len())?.sandboxes;
    let scores = std::thread::scope(|scope| {
        let tries = forks.iter().zip(FIXES).map(|(fork, fix)| scope.spawn(|| score(fork, fix)));
        let tries: Vec<_> = tries.collect();
        tries.into_iter().flat_map(|thread| thread.join()).collect::<Result<Vec<_>, _>>()
    })?;

    let (_, best) = scores.iter().zip(&forks).max_by_key(|(score, _)| **score).ok_or("no fix")?;
    best.checkpoint(Tags::named("best"))?;
    sandbox.rollback(Some("best"))?;
    forks.iter().try_for_each(Sandbox::delete)?;

    let kept = sandbox.exec(&Call::argv(["cat", "calc.py"]))?.stdout;
    print!("scores {scores:?}, kept: {}", String::from_utf8_lossy(&kept));
    Ok(())
}
