//! The one version of `slotcar agent`, and the roster that it follows.
//!
//! Invariant: a name always means the same rules. Servers and the roster know versions by name, so
//! rules that changed under one would go live with no deploy and no way back.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::StartError;
use crate::agent::{Agent, Intent, Outcome, Site, Wishes};
use crate::config::Roster;
use crate::ids::unix_ms;
use crate::rules::Rules;
use crate::state::{StateError, VersionRecord};
use crate::telemetry::status::Problem;

/// With no `name`, the version is named after its rules. Whatever else the folder holds is served
/// until a version has been activated after it.
pub fn start_single(
    site: &Arc<Site>,
    rules: Rules,
    name: Option<String>,
    roster: Option<PathBuf>,
    stop: CancellationToken,
) -> Result<JoinHandle<Result<Outcome, StateError>>, StartError> {
    let name = name.unwrap_or_else(|| format!("r{:08x}", rules.fingerprint() as u32));
    let first_wishes = match &roster {
        Some(path) => wishes(&name, Roster::read(path)?),
        None => Wishes { intent: Intent::Newest, listed: Vec::new(), problem: None },
    };

    let (own, others): (Vec<_>, Vec<_>) =
        site.folder.catalog.versions()?.into_iter().partition(|version| version.name == name);
    let version = match own.into_iter().next() {
        Some(held) if Rules::compile(&held.rules).is_ok_and(|held| held.fingerprint() == rules.fingerprint()) => held,
        Some(_) => return Err(StartError::OtherRules { folder: site.config.storage_path.clone(), name }),
        None => {
            let (name, rules) = (name.clone(), rules.source().to_owned());
            let version = VersionRecord { name, rules, born_at_ms: unix_ms(), retired: false };
            site.folder.catalog.put_version(&version)?;
            version
        }
    };
    others.iter().try_for_each(|other| site.discard_version(&other.name))?;

    let (sender, wished) = watch::channel(first_wishes);
    let agent = Agent::open(site.clone(), version, Arc::new(rules), wished, stop.clone())?;
    let period = site.config.heartbeat_interval / 2;
    tokio::spawn(stop.run_until_cancelled_owned(async move {
        loop {
            tokio::time::sleep(period).await;
            roster.iter().for_each(|path| follow(path, &name, &sender));
        }
    }));
    Ok(agent.spawn())
}

fn follow(roster: &Path, name: &str, sender: &watch::Sender<Wishes>) {
    match Roster::read(roster) {
        Ok(roster) => drop(sender.send_replace(wishes(name, roster))),
        Err(error) => sender.send_modify(|wishes| {
            let fix = "Correct it. Until then the last roster that could be read holds.";
            wishes.problem = Some(Problem::warning(format!("cannot use the roster: {error}"), fix));
        }),
    }
}

fn wishes(name: &str, roster: Roster) -> Wishes {
    let listed = roster.versions.iter().any(|version| version == name);
    Wishes { intent: Intent::Roster { target: roster.target == name, listed }, listed: roster.versions, problem: None }
}
