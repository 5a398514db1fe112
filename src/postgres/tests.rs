//! What the stream and a copy promise their consumer, on a real Postgres.

use std::time::Duration;

use tokio::net::TcpStream;

use super::connect::roots::Bundle;
use super::connect::tls::Tls;
use super::copy::{Layout, Locked};
use super::wal::slots;
use super::{Replication, Source, SourceError, WalEvent, catalog, copy_binary, copy_text};
use crate::config::{SourceConfig, SslMode};
use crate::ids::{HistoryId, Lsn};
use crate::rules::TablePattern;
use crate::support::certificates::Certificates;
use crate::support::postgres::Postgres;
use crate::support::wait::{block_on, eventually, holds_for};

const TIMEOUT: Duration = Duration::from_secs(3);

fn source(pg: &Postgres) -> Source {
    let config = SourceConfig {
        host: "127.0.0.1".into(),
        port: pg.port(),
        user: "postgres".into(),
        database: "postgres".into(),
        ssl_mode: SslMode::Disable,
        ..SourceConfig::default()
    };
    Source::new(&config, "everything").unwrap().with_timeout(TIMEOUT)
}

#[test]
fn a_consumer_that_stops_reading_keeps_its_connection_and_a_bounded_queue() {
    const ROWS: usize = 100;
    let pg = Postgres::start();
    let (sql, source) = (pg.sql(), source(&pg));
    sql.run("CREATE TABLE t (v text); CREATE PUBLICATION everything FOR ALL TABLES");
    let mut stream = block_on(async {
        let mut replication = Replication::connect(&source, &slots::name("test", "v1", HistoryId(1)), Lsn(0)).await?;
        replication.create_slot(Postgres::version() * 10_000).await?;
        replication.start().await
    })
    .unwrap();
    // Each row is 1 MiB. Five to a transaction keep the queues from filling with anything else.
    let insert = "INSERT INTO t SELECT repeat('x', 1 << 20) FROM generate_series(1, 5)";
    let ends: Vec<Lsn> = (0..ROWS / 5)
        .map(|_| {
            sql.run(insert);
            sql.value("SELECT pg_current_wal_lsn()")
        })
        .collect();

    let sent = || sql.value::<Lsn>("SELECT sent_lsn FROM pg_stat_replication");
    eventually("the first rows to be sent", || sent() >= ends[0]);
    stream.confirm(ends[0]);
    holds_for(TIMEOUT + Duration::from_secs(1), "less than 70 MiB has left Postgres", || sent() < ends[70 / 5]);
    assert_eq!(sql.value::<Lsn>("SELECT confirmed_flush_lsn FROM pg_replication_slots"), ends[0]);

    let mut rows = 0;
    while rows < ROWS {
        rows += usize::from(matches!(block_on(stream.next()).unwrap(), WalEvent::Data(data) if data.len() > 1 << 20));
    }
}

#[test]
fn a_binary_copy_gives_the_text_that_postgres_prints() {
    let pg = Postgres::start();
    let (sql, source) = (pg.sql(), source(&pg));
    sql.run(
        r#"CREATE TYPE mood AS ENUM ('ok', 'très	bon'); CREATE DOMAIN feeling AS mood;
           CREATE TABLE t (id serial PRIMARY KEY, small int2, big int8, yes bool, words text, padded char(5),
             short varchar(9), j json, jb jsonb, u uuid, m mood, f feeling, d date, ts timestamp, tz timestamptz, ms timestamptz(3));
           SELECT setseed(0.5);
           INSERT INTO t (small, big, yes, words, padded, short, j, jb, u, m, f)
             SELECT random() * 65534 - 32767, (random() - 0.5) * 2 ^ (n % 64), n % 2 = 0, repeat(E'é\t\\N\n🏁', n % 4),
                    left('aß', n % 3), E'\\N', ('{"b":  1, "a": [' || n || ']}')::json, ('{"b":  1e2, "a": [' || n || ']}')::jsonb,
                    md5(n::text)::uuid, (enum_range(NULL::mood))[n % 3], (enum_range(NULL::mood))[n % 3]
             FROM generate_series(1, 200) n;
           INSERT INTO t (id, small, big) VALUES (-2147483648, -32768, -9223372036854775808), (2147483647, 32767, 9223372036854775807);
           INSERT INTO t (d) VALUES ('5874897-12-31'), ('4714-11-24 BC');
           INSERT INTO t (d, ts, tz, ms) SELECT at, at, at AT TIME ZONE 'UTC', at AT TIME ZONE 'UTC' FROM (
             SELECT unnest('{infinity, -infinity, 4714-11-24 BC, 294276-12-31 23:59:59.9994, 0001-12-31 23:59:59.999999 BC,
                             0001-01-01, 0005-02-29 BC, 9999-12-31 23:59:59.5, 10000-01-01, 1999-12-31 23:59:59.00001}'::timestamp[])
             UNION ALL SELECT make_timestamp(year, 2, 27, 0, 0, 0) + day * interval '1 day'
               FROM unnest('{1600, 1900, 2000, 2023, 2024, 2100, 2400}'::int[]) year, generate_series(0, 3) day
             UNION ALL SELECT '2000-01-01'::timestamp + (random() - 0.5) * interval '4000000 days' / 10 ^ (n % 9)
               FROM generate_series(1, 3000) n) moments (at);
           CREATE PUBLICATION everything FOR ALL TABLES"#,
    );
    let [binary, text] = [false, true].map(|with_places| {
        block_on(async {
            let connection = source.connect().await?;
            let pattern = TablePattern { schema: "public".into(), name: "t".into() };
            let layout = Layout::new(&catalog::tables(&connection, &source, &[pattern]).await?[0], &[true; 16]);
            let table = Locked::new(connection, &layout, false).await?.unwrap();
            let all = 0..table.end;
            table.chunk(all, 1 << 20, with_places).await.map(|(chunk, _)| chunk.unwrap())
        })
        .unwrap()
    });

    let mut rows = copy_binary::Rows::new(binary.wires.as_deref().unwrap(), &binary.text).unwrap();
    let (mut lines, mut splitter, mut count) = (str::from_utf8(&text.text).unwrap(), copy_text::Rows::default(), 0);
    while let Some(fields) = rows.next::<Option<&str>>().unwrap() {
        assert_eq!(fields, Vec::from_iter(splitter.take_line(&mut lines).unwrap().take(16)));
        count += 1;
    }
    assert_eq!((count, lines), (3242, ""));
}

#[test]
fn a_providers_authority_counts_only_for_its_own_names_and_only_without_cacert() {
    let (certificates, mut pg) = (Certificates::create(), Postgres::start());
    certificates.issue("server", "ca", "subjectAltName = DNS:db.provider.test, DNS:db.other.test");
    certificates.serve(&mut pg, "server");
    let provider = Bundle { domains: &[".provider.test"], pem: &certificates.read("ca.crt") };
    let connects = |name: &str, cacert| {
        let config =
            SourceConfig { host: "127.0.0.1".into(), tls_servername: Some(name.into()), cacert, ..Default::default() };
        let tls = Tls::new(&config, std::slice::from_ref(&provider)).unwrap().unwrap();
        block_on(async { tls.upgrade(TcpStream::connect(("127.0.0.1", pg.port())).await.unwrap()).await }).is_ok()
    };
    assert!(connects("db.provider.test", None));
    assert!(!connects("db.other.test", None));
    assert!(!connects("db.provider.test", Some(certificates.read("alone.crt"))));
}

#[test]
fn a_slot_is_guarded_by_its_owners_lock_even_while_it_is_inactive() {
    let pg = Postgres::start();
    let (source, name) = (source(&pg), slots::name("test", "v1", HistoryId(1)));
    let connection = block_on(source.connect()).unwrap();
    let mut owner = block_on(Replication::connect(&source, &name, Lsn(0))).unwrap();
    block_on(owner.create_slot(connection.version())).unwrap();

    let slot = block_on(slots::get(&connection, &name)).unwrap().unwrap();
    assert!(slot.locked && slot.active_pid.is_none(), "{slot:?}");
    assert!(!block_on(slots::drop_unlocked(&connection, &name)).unwrap());
    assert!(matches!(block_on(Replication::connect(&source, &name, Lsn(0))), Err(SourceError::SlotBusy(_))));
    assert!(matches!(block_on(slots::drop_unlocked(&connection, "theirs")), Err(SourceError::ForeignSlot(_))));

    drop(owner);
    eventually("the slot to be dropped", || block_on(slots::drop_unlocked(&connection, &name)).unwrap());
    assert!(pg.sql().slots().is_empty());
    let missing = block_on(async { Replication::connect(&source, &name, Lsn(0)).await?.start().await });
    assert!(matches!(missing, Err(SourceError::SlotLost(_))));
}
