//! A fleet of simulated nodes, and the people who give it jobs. All of them speak to a real hub, as real ones do.

mod node;
mod statements;

use anyhow::{Context, Result, bail, ensure};
use muster_common::base::ids::{Name, random_id};
use muster_common::base::keys::sha256_hex;
use muster_common::client::connect;
use muster_common::client::credentials::{Credentials, EnrolAs};
use muster_common::fleet::token::Token;
use muster_common::job::log::{self, LogStream};
use muster_common::job::receipt::Authority;
use muster_proto::v1::access_client::AccessClient;
use muster_proto::v1::fleet_client::FleetClient;
use muster_proto::v1::jobs_client::JobsClient;
use muster_proto::v1::{self as proto};
use node::{News, Node, Ran};
use std::collections::HashSet;
use std::time::{Duration, Instant};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tonic::transport::Channel;

const PEOPLE: u32 = 10;
/// Each node is in one, and every other person's jobs ask for one.
const POOLS: u32 = 5;
const SUBMITS_AT_ONCE: u32 = 200;
const ENROLMENTS_AT_ONCE: u32 = 50;
/// For word from any node at all.
const TIMEOUT: Duration = Duration::from_secs(90);

pub(crate) struct Fleet {
    admin: Channel,
    authority: Authority,
    people: Vec<JobsClient<Channel>>,
    pools: u32,
    news: mpsc::UnboundedReceiver<News>,
    is_open: watch::Sender<bool>,
    nodes: JoinSet<Result<()>>,
}

pub(crate) struct Latency {
    /// From the call of Submit until the node has the assignment.
    pub to_assignment: Duration,
    /// From the call of Finish until a watcher has the end.
    pub to_watcher: Duration,
}

impl Fleet {
    /// Returns once every node has attested. None takes work before [`Self::open`].
    pub(crate) async fn connect(admin: &Credentials, nodes: u32, has_long_jobs: bool) -> Result<Self> {
        let (tell, news) = mpsc::unbounded_channel();
        let mut fleet = Self {
            admin: connect::authenticated(admin)?,
            authority: Authority::from_pem(admin.authority_pem.as_bytes())?,
            people: Vec::new(),
            pools: POOLS.min(nodes),
            news,
            is_open: watch::Sender::new(false),
            nodes: JoinSet::new(),
        };
        let token = fleet.token("submitter", PEOPLE).await?;
        for _ in 0..PEOPLE {
            let login = Credentials::enrol(&token, EnrolAs::Person).await?;
            fleet.people.push(JobsClient::new(connect::authenticated(&login)?));
        }
        let token = fleet.token("node", nodes).await?;
        for number in 0..nodes + ENROLMENTS_AT_ONCE {
            if number >= ENROLMENTS_AT_ONCE {
                ensure!(matches!(fleet.next_news().await?, News::Attested), "a node ran a job too soon");
            }
            if number < nodes {
                let (token, tell, is_open) = (token.clone(), tell.clone(), fleet.is_open.subscribe());
                let (name, pool) = (Name::from_hint(&format!("node-{number}")), number % fleet.pools);
                fleet.nodes.spawn(async move {
                    let identity = Credentials::enrol(&token, EnrolAs::Node { name: Some(name) }).await?;
                    Node::new(&identity, has_long_jobs, tell)?.serve(pool, is_open).await
                });
            }
        }
        Ok(fleet)
    }

    pub(crate) fn open(&self) {
        self.is_open.send_replace(true);
    }

    /// Returns the jobs' ids, and how long each submit took.
    pub(crate) async fn submit(&self, jobs: u32) -> Result<(Vec<String>, Vec<Duration>)> {
        let mut callers = JoinSet::new();
        for caller in 0..SUBMITS_AT_ONCE {
            let person = caller % PEOPLE;
            let mut client = self.people[person as usize].clone();
            let pool = (person % 2 == 1).then_some(person / 2 % self.pools);
            callers.spawn(async move {
                let mut submitted = Vec::new();
                for _ in (caller..jobs).step_by(SUBMITS_AT_ONCE as usize) {
                    let began = Instant::now();
                    let job = client.submit(request(&["true"], pool)).await?.into_inner();
                    ensure!(job.state == "queued", "job {} is {} too soon", job.id, job.state);
                    submitted.push((job.id, began.elapsed()));
                }
                Ok(submitted)
            });
        }
        let submitted: Vec<_> = callers.join_all().await.into_iter().collect::<Result<_>>()?;
        Ok(submitted.into_iter().flatten().unzip())
    }

    /// Fails if a job runs twice.
    pub(crate) async fn await_ends(&mut self, ids: &[String]) -> Result<()> {
        let mut left: HashSet<_> = ids.iter().collect();
        while !left.is_empty() {
            let Ran { job, .. } = self.next_run().await?;
            ensure!(left.remove(&job), "job {job} ran twice");
        }
        Ok(())
    }

    /// Checks that these are all the hub's jobs and have succeeded. Of at least `sample`, evenly spread, it checks the
    /// receipt, and the log and progress against that.
    pub(crate) async fn check(&self, ids: &[String], sample: usize) -> Result<()> {
        let status = FleetClient::new(self.admin.clone()).get_status(proto::GetStatusRequest {}).await?;
        let counts = status.into_inner().jobs_by_state;
        ensure!(counts == [("succeeded".to_owned(), ids.len() as u64)].into(), "the hub counts {counts:?}");
        let mut jobs = JobsClient::new(self.admin.clone());
        for id in ids.iter().step_by((ids.len() / sample).max(1)) {
            let envelope = jobs.get_receipt(proto::JobRequest { id: id.clone() }).await?.into_inner().json;
            let receipt = self.authority.verify(envelope.as_bytes())?;
            let job = jobs.get(proto::JobRequest { id: id.clone() }).await?.into_inner();
            let mut frames = Vec::new();
            self.follow_log(id, |stream, data| frames.extend(log::encode(stream, data))).await?;
            let exits: Vec<_> =
                job.progress.iter().flat_map(|all| &all.runs).map(|run| run.exit_code).collect();
            ensure!(receipt.job.as_str() == id && receipt.attempt == 1, "job {id} has another's receipt");
            ensure!(
                job.node.as_deref() == Some(receipt.node.as_str()),
                "job {id} has another node's receipt"
            );
            ensure!(receipt.log.sha256 == sha256_hex(&frames), "the log of job {id} is not its receipt's");
            ensure!(exits == [Some(0)], "the runs of job {id} ended with {exits:?}");
        }
        Ok(())
    }

    /// The job lasts long enough for its watcher to be waiting by its end.
    pub(crate) async fn run_one(&mut self) -> Result<Latency> {
        let (mut client, began) = (self.people[0].clone(), Instant::now());
        let id = client.submit(request(&["sleep"], None)).await?.into_inner().id;
        let mut changes = client.watch(proto::JobRequest { id: id.clone() }).await?.into_inner();
        while changes.message().await?.context("the job did not succeed")?.state != "succeeded" {}
        let seen_at = Instant::now();
        let Ran { job, assigned_at, finishing_at } = self.next_run().await?;
        ensure!(job == id, "job {job} ran twice");
        Ok(Latency { to_assignment: assigned_at - began, to_watcher: seen_at - finishing_at })
    }

    /// Returns once a follower has had all of it, in order.
    pub(crate) async fn follow_long_log(&mut self, mib: u32) -> Result<()> {
        let job = self.people[0].submit(request(&["print", &mib.to_string()], None)).await?.into_inner();
        let (mut frames, mut is_in_order) = (0, true);
        self.follow_log(&job.id, |stream, data| {
            if stream == LogStream::Stdout {
                is_in_order &= data.first() == Some(&((frames / node::FRAMES_A_MIB) as u8));
                frames += 1;
            }
        })
        .await?;
        ensure!(
            is_in_order && frames == mib * node::FRAMES_A_MIB,
            "the follower got {frames} frames, or in disorder"
        );
        self.await_ends(&[job.id]).await
    }

    async fn follow_log(&self, id: &str, mut receive: impl FnMut(LogStream, &[u8])) -> Result<()> {
        let request = proto::ReadLogRequest { id: id.to_owned(), follow: true, ..Default::default() };
        let mut chunks = JobsClient::new(self.admin.clone()).read_log(request).await?.into_inner();
        while let Some(chunk) = chunks.message().await? {
            chunk.frames.iter().for_each(|frame| receive(frame.stream(), &frame.data));
        }
        Ok(())
    }

    async fn token(&self, role: &str, uses: u32) -> Result<Token> {
        let request =
            proto::CreateTokenRequest { role: role.into(), uses, ttl_ms: 3_600_000, ..Default::default() };
        Ok(AccessClient::new(self.admin.clone()).create_token(request).await?.into_inner().text.parse()?)
    }

    async fn next_run(&mut self) -> Result<Ran> {
        let News::Ran(ran) = self.next_news().await? else { bail!("a node attested twice") };
        Ok(ran)
    }

    async fn next_news(&mut self) -> Result<News> {
        tokio::select! {
            Some(news) = self.news.recv() => Ok(news),
            Some(ended) = self.nodes.join_next() => bail!("a node has stopped: {:?}", ended?),
            () = tokio::time::sleep(TIMEOUT) => bail!("nothing has happened for {TIMEOUT:?}"),
        }
    }
}

fn request(command: &[&str], pool: Option<u32>) -> proto::SubmitRequest {
    let step = proto::Step { command: muster_common::base::wire::strings(command), ..Default::default() };
    let labels = pool.map(|pool| ("pool".to_owned(), pool.to_string())).into_iter().collect();
    let spec = proto::JobSpec { steps: vec![step], labels, ..Default::default() };
    proto::SubmitRequest { spec: Some(spec), request_key: random_id(), queue: false }
}
