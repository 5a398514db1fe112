//! The feed of a server that runs apart from its agents: it tails them into its own folder.
//!
//! Invariant: what the folder holds is offered before any agent is asked, and stays offered whatever
//! happens to the agents, until `retention` lets it go.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::agents::Agents;
use super::follow::{Follower, Store};
use super::retention::{self, Standing};
use super::{AgentPosition, Feed, FeedError, Local, MarkerDesk, Offer, Timing};
use crate::config::Secret;
use crate::ids::{ClientHash, HistoryId, Position};
use crate::log::{self, FolderLock, Log, Options};
use crate::telemetry::metrics;

const MAX_ASKING: usize = 4096;

type Question = oneshot::Sender<Vec<AgentPosition>>;

pub struct Remote {
    /// Holds the offers of our copies, and the desk at which markers are gathered for the agents.
    local: Local,
    questions: mpsc::Sender<Question>,
    /// Keeps the copies offered once tailing has stopped.
    _last_offers: Arc<Mutex<Vec<Offer>>>,
}

impl Remote {
    /// Locks `dir` and opens the copies in it. Call it within a runtime; tailing ends with `stop`.
    pub fn start(
        dir: &Path,
        urls: &[String],
        token: Secret,
        ca_pem: Option<String>,
        stop: CancellationToken,
    ) -> Result<Arc<Remote>, FeedError> {
        let agents = Agents::new(urls, token, ca_pem.as_deref(), Timing::default())?;
        Self::start_with(dir, Arc::new(agents), Timing::default(), Options::default(), stop)
    }

    pub(super) fn start_with(
        dir: &Path,
        agents: Arc<Agents>,
        timing: Timing,
        options: Options,
        stop: CancellationToken,
    ) -> Result<Arc<Remote>, FeedError> {
        let local = Local::new();
        let mut keeper = Keeper {
            dir: dir.to_owned(),
            options,
            timing,
            local: local.clone(),
            agents: agents.clone(),
            histories: BTreeMap::new(),
            last_offers: Arc::default(),
            _lock: log::lock_folder(dir)?,
        };
        let mut stores = Vec::new();
        for history in log::stored_histories(dir)? {
            let mut store = Store::new(dir, history, &keeper.options, &local);
            store.load()?;
            stores.push((history, store));
        }
        for (history, store) in stores {
            keeper.follow(history, store);
        }

        let (questions, asked) = mpsc::channel(MAX_ASKING);
        for name in agents.names.clone() {
            tokio::spawn(stop.clone().run_until_cancelled_owned(async move { name.watch().await }));
        }
        tokio::spawn(stop.clone().run_until_cancelled_owned(answer_questions(agents.clone(), asked, timing)));
        tokio::spawn(stop.clone().run_until_cancelled_owned(forward_markers(agents, local.markers())));
        let _last_offers = keeper.last_offers.clone();
        tokio::spawn(keeper.run(stop));

        Ok(Arc::new(Remote { local, questions, _last_offers }))
    }
}

impl Feed for Remote {
    fn logs(&self) -> watch::Receiver<Vec<Arc<Log>>> {
        self.local.logs()
    }

    fn positions(&self) -> BoxFuture<'_, Vec<AgentPosition>> {
        Box::pin(async {
            let (question, answer) = oneshot::channel();
            let _ = self.questions.send(question).await;
            answer.await.unwrap_or_default()
        })
    }

    fn marker(&self, client: Option<ClientHash>) -> BoxFuture<'_, Result<Position, FeedError>> {
        self.local.marker(client)
    }
}

/// One round of requests answers all who asked before it began.
async fn answer_questions(agents: Arc<Agents>, mut asked: mpsc::Receiver<Question>, timing: Timing) {
    let mut questions = Vec::new();
    while asked.recv_many(&mut questions, MAX_ASKING).await > 0 {
        let answers = agents.resolved().await.into_iter().map(|agent| async move {
            // An agent that is known to be down must not hold up every new connection.
            let patience = if agent.is_down() { timing.request / 30 } else { timing.request * 2 };
            tokio::time::timeout(patience, agent.positions()).await.unwrap_or_default()
        });
        let positions = join_all(answers).await.concat();
        for question in questions.drain(..) {
            let _ = question.send(positions.clone());
        }
    }
}

async fn forward_markers(agents: Arc<Agents>, mut desk: MarkerDesk) {
    let mut failed: Option<SocketAddr> = None;
    loop {
        let batch = desk.next().await;
        let mut agents = agents.resolved().await;
        agents.sort_by_cached_key(|agent| {
            let activation = agent.offers().and_then(|offers| offers.iter().filter_map(|offer| offer.activation).max());
            (agent.is_down(), Some(agent.address()) == failed, Reverse(activation))
        });
        let mut answer = Err("no agent is in reach".to_owned());
        for agent in agents {
            answer = agent.marker(&batch.clients).await.map_err(|error| format!("{}: {error}", agent.address()));
            if answer.is_ok() {
                break;
            }
            failed = Some(agent.address());
        }
        batch.reply(answer);
    }
}

/// Starts a follower for each history that appears, and deletes the copies that are retired.
struct Keeper {
    dir: PathBuf,
    options: Options,
    timing: Timing,
    local: Local,
    agents: Arc<Agents>,
    histories: BTreeMap<HistoryId, Kept>,
    last_offers: Arc<Mutex<Vec<Offer>>>,
    _lock: FolderLock,
}

struct Kept {
    follower: Follower,
    stop: CancellationToken,
    task: JoinHandle<()>,
    /// The agent that last offered it.
    agent: Option<SocketAddr>,
    /// Since when `retention` has found it dispensable.
    dispensable_since: Option<Instant>,
}

impl Kept {
    async fn end(self, last_step: impl FnOnce(&mut Store) + Send + 'static) {
        self.stop.cancel();
        let _ = self.task.await;
        let store = self.follower.store;
        let _ = tokio::task::spawn_blocking(move || last_step(&mut store.lock())).await;
    }
}

impl Keeper {
    fn follow(&mut self, history: HistoryId, store: Store) {
        let follower = Follower {
            history,
            store: Arc::new(Mutex::new(store)),
            agents: self.agents.clone(),
            timing: self.timing,
            caught_up_at: Arc::new(Mutex::new(Instant::now())),
        };
        let stop = CancellationToken::new();
        let task = tokio::spawn(follower.clone().run(stop.clone()));
        self.histories.insert(history, Kept { follower, stop, task, agent: None, dispensable_since: None });
    }

    async fn run(mut self, stop: CancellationToken) {
        let mut changes = self.agents.changes();
        while !stop.is_cancelled() {
            self.review().await;
            stop.run_until_cancelled(tokio::time::timeout(self.timing.keepalive, changes.changed())).await;
        }
        // A server that is draining still reads these logs.
        let logs = self.local.logs().borrow().clone();
        self.last_offers.lock().extend(logs.into_iter().map(|log| self.local.offer(log)));
        for kept in std::mem::take(&mut self.histories).into_values() {
            kept.end(Store::close).await;
        }
    }

    async fn review(&mut self) {
        let mut answering = Vec::new();
        let mut offered = Vec::new();
        for agent in self.agents.all() {
            let Some(offers) = agent.offers() else { continue };
            answering.push(agent.address());
            for AgentPosition { history, .. } in offers {
                if !self.histories.contains_key(&history) {
                    tracing::info!(%history, agent = %agent.address(), "fetching a new history");
                    self.follow(history, Store::new(&self.dir, history, &self.options, &self.local));
                }
                self.histories.entry(history).and_modify(|kept| kept.agent = Some(agent.address()));
                offered.push(history);
            }
        }
        let copies = self.local.positions().await;
        let names = &self.agents.names;
        let everyone_answers = names.iter().all(|name| name.agents().iter().any(|agent| agent.offers().is_some()));
        let standing = |(&history, kept): (&HistoryId, &Kept)| Standing {
            history,
            copy: copies.iter().find(|copy| copy.history == history).copied(),
            offered: offered.contains(&history),
            agent_answers: kept.agent.map_or(everyone_answers && !names.is_empty(), |agent| answering.contains(&agent)),
        };
        let all: Vec<Standing> = self.histories.iter().map(standing).collect();

        let served = retention::leader(&all).and_then(|leader| self.histories.get(&leader.history));
        let silent = served.map_or(Duration::ZERO, |kept| kept.follower.caught_up_at.lock().elapsed());
        // An idle agent says that we are caught up only once per keepalive.
        metrics::server().tail_lag_seconds.set(silent.saturating_sub(self.timing.keepalive).as_secs_f64());

        for standing in &all {
            let (history, grace) = (standing.history, retention::grace(standing, &all, self.timing.grace));
            let Some(kept) = self.histories.get_mut(&history) else { continue };
            kept.dispensable_since = grace.map(|_| kept.dispensable_since.unwrap_or_else(Instant::now));
            if grace.zip(kept.dispensable_since).is_some_and(|(grace, since)| since.elapsed() >= grace)
                && let Some(kept) = self.histories.remove(&history)
            {
                kept.end(move |store| match store.delete() {
                    Ok(()) => tracing::info!(%history, "deleted the copy of a retired history"),
                    Err(error) => tracing::warn!(%history, "{error}"),
                })
                .await;
            }
        }
    }
}
