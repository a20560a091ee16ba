//! Requests that name a second sandbox or a snapshot, which may be on another node.
//!
//! Each is tried as it is. If the node misses something, that is brought there, and it is tried again.

use coppice_api::routes::{DELETE_SNAPSHOT, GET_SANDBOX, Operation, PERSIST};
use coppice_api::{
    AdoptRequest, DiffRequest, Error, ErrorKind, Result, RollbackRequest, SandboxInfo, Subject,
};
use coppice_gateway::body::{self, Response};
use coppice_gateway::monitor;
use http::{Method, StatusCode};

use super::Errand;
use super::locate::Until;
use super::replay::Replay;
use crate::members::Member;

/// How often operands are brought for one request. A drain may take them away again.
const MOST_TRIES: usize = 4;

#[derive(Clone, Copy)]
enum Operand<'a> {
    Sandbox(&'a str),
    Snapshot(&'a str),
    Either(&'a str),
}

impl Errand<'_> {
    pub async fn with_operands(
        &self,
        operation: Operation,
        sandbox: &str,
        request: Replay,
    ) -> Result<Response> {
        match operation {
            Operation::Rollback => {
                let RollbackRequest { snapshot, .. } = request.json()?;
                let operands: Vec<_> =
                    snapshot.as_deref().map(Operand::Snapshot).into_iter().collect();
                self.gather(Some(sandbox), &operands, request).await
            }
            Operation::Adopt => {
                let AdoptRequest { fork } = request.json()?;
                self.gather(Some(sandbox), &[Operand::Sandbox(&fork)], request).await
            }
            _ => {
                let DiffRequest { from, to, .. } = request.json()?;
                let names = [Some(to.as_str()), from.as_deref()].into_iter().flatten();
                self.gather(None, &names.map(Operand::Either).collect::<Vec<_>>(), request).await
            }
        }
    }

    /// With no sandbox of its own, the request goes to the node of the first operand that can be found.
    async fn gather(
        &self,
        sandbox: Option<&str>,
        operands: &[Operand<'_>],
        request: Replay,
    ) -> Result<Response> {
        let mut tries = 0;
        loop {
            let (member, response) = match sandbox {
                Some(sandbox) => self.deliver(sandbox, &request).await?,
                None => {
                    let member = self.anchor(operands).await?;
                    match self.send(&member, &request).await {
                        Ok(response) => (member, response),
                        Err(failure) => {
                            self.pause_unless_begun(failure, &request).await?;
                            continue;
                        }
                    }
                }
            };
            tries += 1;
            if response.status() != StatusCode::NOT_FOUND || tries > MOST_TRIES {
                return Ok(request.relay(response));
            }
            let mut has_brought = false;
            for &operand in operands {
                has_brought |= self.bring_to(&member, operand).await?;
            }
            if !has_brought {
                return Ok(request.relay(response));
            }
        }
    }

    async fn anchor(&self, operands: &[Operand<'_>]) -> Result<Member> {
        let mut first_error = None;
        for &operand in operands {
            match self.find(operand).await {
                Ok((member, _)) => return Ok(member),
                // A name that many snapshots have may mean one of them to the other side.
                Err(error) if error.kind() == ErrorKind::Conflict => {
                    first_error = first_error.or(Some(error))
                }
                Err(error) => return Err(error),
            }
        }
        Err(first_error.unwrap_or_else(|| Error::missing("snapshot or sandbox", "")))
    }

    /// Returns whether it was elsewhere.
    async fn bring_to(&self, member: &Member, operand: Operand<'_>) -> Result<bool> {
        let (holder, subject) = match self.find(operand).await {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
            found => found?,
        };
        if holder.store == member.store {
            return Ok(false);
        }
        match self.bring(subject, &holder, member).await {
            Ok(()) => Ok(true),
            Err(crate::peer::Failure::Refused(error)) => Err(error),
            Err(failure) => self.pause(failure).await.map(|()| true),
        }
    }

    async fn find(&self, operand: Operand<'_>) -> Result<(Member, Subject)> {
        let sandbox = async |name| {
            let request = Replay::bare(Method::GET, GET_SANDBOX.at([name]).path);
            let (member, response) = self.deliver(name, &request).await?;
            let info: SandboxInfo = monitor::decode(response).await?;
            Ok((member, Subject::Sandbox(info.id)))
        };
        let snapshot = async |name| {
            let (member, info) = self.find_snapshot(name).await?;
            Ok((member, Subject::Snapshot(info.id)))
        };
        let is_missing =
            |found: &Result<_>| found.as_ref().is_err_and(|it| it.kind() == ErrorKind::NotFound);
        match operand {
            Operand::Sandbox(name) => sandbox(name).await,
            Operand::Snapshot(name) => snapshot(name).await,
            Operand::Either(name) => {
                let is_sandbox = matches!(name.parse(), Ok(Subject::Sandbox(_)));
                let mut found = if is_sandbox { sandbox(name).await } else { snapshot(name).await };
                if is_missing(&found) && name.parse::<Subject>().is_err() {
                    found = sandbox(name).await;
                }
                if is_missing(&found) {
                    Err(Error::missing("snapshot or sandbox", name))
                } else {
                    found
                }
            }
        }
    }

    /// The sandbox's own and its ancestors' are on its node. Any other may be anywhere.
    pub async fn find_snapshot_of(
        &self,
        sandbox: &str,
        name: &str,
        request: Replay,
    ) -> Result<Response> {
        let (_, response) = self.deliver(sandbox, &request).await?;
        if response.status() != StatusCode::NOT_FOUND {
            return Ok(request.relay(response));
        }
        Ok(body::json(StatusCode::OK, &self.find_snapshot(name).await?.1))
    }

    pub async fn persist(&self, snapshot: &str, mut request: Replay) -> Result<Response> {
        loop {
            let (member, info) = self.find_snapshot(snapshot).await?;
            request.set_target(PERSIST.at([&info.id.to_string()]).path);
            match self.send(&member, &request).await {
                Ok(response) => return Ok(request.relay(response)),
                Err(failure) => self.pause(failure).await?,
            }
        }
    }

    /// From every node. A copy may be on its way meanwhile, so this goes on until none is found.
    pub async fn delete_snapshot(&self, snapshot: &str) -> Result<()> {
        let (_, info) = self.find_snapshot(snapshot).await?;
        let request = Replay::bare(Method::DELETE, DELETE_SNAPSHOT.at([&info.id.to_string()]).path);
        while !self.survey(&request, Until::AllHaveAnswered).await?.is_empty() {}
        Ok(())
    }
}
