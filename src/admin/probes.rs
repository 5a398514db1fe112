//! The startup, liveness and readiness probes, over HTTP and as files.
//!
//! Invariant: a probe does no I/O of its own to find its answer, and tells a stranger nothing but
//! yes or no.

use std::fs;
use std::io;
use std::path::Path;
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::{Admin, Health, iso_time};

/// Always served, since `slotcar health` reads it.
pub const HEALTH_PATH: &str = "/probes/health";

/// In the working directory, where PowerSync puts them.
const FOLDER: &str = ".probes";

pub fn router(admin: &Admin) -> Router<Admin> {
    let probe = |passes: fn(Health) -> bool| {
        get(move |State(admin): State<Admin>| async move {
            let health = admin.health();
            let body = json!({"ready": health.ready, "started": true, "touched_at": iso_time(health.touched_at_ms)});
            (if passes(health) { StatusCode::OK } else { StatusCode::BAD_REQUEST }, Json(body))
        })
    };
    let summary = get(|State(admin): State<Admin>| async move {
        let health = admin.health();
        let well = health.live && health.ready && !health.stalled;
        (if well { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, Json(health))
    });
    let router = Router::new().route(HEALTH_PATH, summary);
    if !admin.config.probes.http {
        return router;
    }
    router
        .route("/probes/startup", probe(|_| true))
        .route("/probes/liveness", probe(|health| health.live))
        .route("/probes/readiness", probe(|health| health.ready))
}

/// Brings the files up to date once a second, and removes them at the end.
pub async fn keep_files(admin: Admin, stop: CancellationToken) {
    let folder = Path::new(FOLDER);
    let mut reported = false;
    while !stop.is_cancelled() {
        let health = admin.health();
        let written = tokio::task::spawn_blocking(move || write_files(folder, health)).await;
        if let Ok(Err(error)) = written
            && !std::mem::replace(&mut reported, true)
        {
            tracing::warn!(
                "cannot write the probe files in {FOLDER}: {error}; \
                 if you do not use them, set healthcheck.probes to {{use_http: true}}"
            );
        }
        stop.run_until_cancelled(tokio::time::sleep(Duration::from_secs(1))).await;
    }
    for name in ["ready", "poll", "startup"] {
        let _ = fs::remove_file(folder.join(name));
    }
    let _ = fs::remove_dir(folder);
}

fn write_files(folder: &Path, health: Health) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    for (name, wanted) in [("startup", true), ("ready", health.ready)] {
        let path = folder.join(name);
        match (wanted, path.exists()) {
            (true, false) => fs::write(path, "")?,
            (false, true) => fs::remove_file(path)?,
            _ => {}
        }
    }
    if health.live {
        fs::write(folder.join("poll"), iso_time(health.touched_at_ms))?;
    }
    Ok(())
}
