//! Keeps a user's rows in a folder and prints them as they change. Run it again with the server
//! down, and the rows are still there.
//!
//! ```sh
//! TOKEN=$(slotcar token --user ann) cargo run --example follow -- http://127.0.0.1:8080 app-data list_todos '{"list":"home"}'
//! ```

use std::error::Error;

use slotcar::client::{CancellationToken, Checkpoint, Client, Endpoint, SyncOptions};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let args: Vec<_> = std::env::args().skip(1).collect();
    let [url, folder, stream, parameters] = &args[..] else {
        return Err("usage: TOKEN=JWT follow URL FOLDER STREAM PARAMETERS".into());
    };

    let client = Client::open(folder)?;
    for table in client.tables() {
        println!("{table}: {} rows from the last run", client.rows(&table).len());
    }
    let subscription = client.stream(stream, serde_json::from_str(parameters)?).subscribe()?;

    // An app would ask its own backend for a fresh token here.
    let endpoint = Endpoint::new(url, || async { std::env::var("TOKEN") })?;
    let stop = CancellationToken::new();
    let syncing = tokio::spawn(client.sync(endpoint, SyncOptions::default(), stop.clone(), print));

    subscription.wait_for_first_sync().await?;
    println!("{} has synced; press Ctrl-C to stop", subscription.id());

    tokio::signal::ctrl_c().await?;
    subscription.unsubscribe();
    stop.cancel();
    Ok(syncing.await??)
}

fn print(checkpoint: &Checkpoint) {
    for change in &checkpoint.changes {
        println!("{}/{}: {}", change.table, change.id, change.new.as_deref().unwrap_or("removed"));
    }
}
