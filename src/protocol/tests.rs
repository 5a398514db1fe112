use serde_json::json;

use super::rsocket::{self, ErrorCode, Frame, FrameError};
use super::*;
use crate::ids::{OpId, RowKey};

const ENCODINGS: [Encoding; 2] = [Encoding::Json, Encoding::Bson];

fn lines() -> Vec<Line> {
    let bucket = Bucket {
        bucket: r#"b["ü\n"]"#.into(),
        checksum: 0xfedc_ba98,
        count: 1 << 40,
        priority: 1,
        subscriptions: vec![Reason::Default(0), Reason::Sub(2)],
    };
    let errors = [None, Some(2)].map(|subscription| StreamError { subscription, message: "bad".into() }).to_vec();
    let (last_op_id, write_checkpoint) = (Id(i64::MAX as u64), Some(Id(7)));
    vec![
        Line::Checkpoint(Checkpoint {
            last_op_id,
            write_checkpoint,
            buckets: vec![bucket.clone()],
            streams: vec![Stream { name: "s".into(), is_default: true, errors }],
        }),
        Line::CheckpointDiff(CheckpointDiff {
            last_op_id,
            write_checkpoint: None,
            updated_buckets: vec![bucket],
            removed_buckets: vec!["gone".into()],
        }),
        Line::PartialCheckpointComplete(PartialComplete { last_op_id, priority: 0 }),
        Line::CheckpointComplete(Complete { last_op_id }),
        Line::TokenExpiresIn(20),
    ]
}

fn encoded(encoding: Encoding) -> Vec<u8> {
    let mut out = Vec::new();
    lines().iter().for_each(|line| line.encode(encoding, &mut out));
    out
}

fn request(body: serde_json::Value) -> Result<StreamRequest, String> {
    decode_object(Encoding::Json, body.to_string().as_bytes()).map_err(|error| error.to_string())
}

#[test]
fn lines_read_back_wherever_the_bytes_are_split() {
    for encoding in ENCODINGS {
        let bytes = encoded(encoding);
        for size in 1..=bytes.len() {
            let (mut decoder, mut found) = (LineDecoder::new(encoding), Vec::new());
            for piece in bytes.chunks(size) {
                decoder.push(piece);
                found.extend(std::iter::from_fn(|| decoder.next_line().unwrap()));
            }
            assert_eq!(found, lines());
            assert!(!decoder.is_mid_line());
        }
    }
    assert_eq!(bson_lines(&encoded(Encoding::Bson)).count(), lines().len());
}

#[test]
fn lines_have_the_bytes_that_sdks_expect() {
    let bytes = |line: Line, encoding| {
        let mut out = Vec::new();
        line.encode(encoding, &mut out);
        out
    };
    let partial = || Line::PartialCheckpointComplete(PartialComplete { last_op_id: Id(25), priority: 1 });
    assert_eq!(
        bytes(partial(), Encoding::Json),
        b"{\"partial_checkpoint_complete\":{\"last_op_id\":\"25\",\"priority\":1}}\n"
    );
    assert_eq!(
        bytes(partial(), Encoding::Bson),
        b"H\0\0\0\x03partial_checkpoint_complete\0&\0\0\0\x02last_op_id\0\x03\0\0\x0025\0\x10priority\0\x01\0\0\0\0\0"
    );
    assert_eq!(bytes(Line::TokenExpiresIn(0), Encoding::Bson), b"\x1b\0\0\0\x10token_expires_in\0\0\0\0\0\0");
}

#[test]
fn unknown_lines_and_fields_are_ignored_and_checksums_wrap() {
    let mut decoder = LineDecoder::new(Encoding::Json);
    decoder.push(b"{\"later\":1}\n\r\n{\"data\":{\"bucket\":\"b\",\"new\":0,\"data\":[");
    decoder.push(br#"{"op_id":"1","op":"MOVE","checksum":4294967295},{"op_id":"2","op":"MOVE","checksum":-1}]}}"#);
    assert_eq!(decoder.next_line().unwrap(), None);
    assert!(decoder.is_mid_line());
    decoder.push(b"\n");
    let Some(Line::Data(data)) = decoder.next_line().unwrap() else { panic!("not a data line") };
    assert_eq!(data.data.iter().map(|op| op.checksum).collect::<Vec<_>>(), [u32::MAX; 2]);
}

#[test]
fn data_lines_written_by_hand_carry_any_text() {
    let mut random = fastrand::Rng::with_seed(1);
    let alphabet: Vec<char> = "\"\\\0\x01\x02\n\x1f !#[]\x7faaaaaaaaé¢Ü😀".chars().collect();
    let mut text = || (0..random.usize(..40)).map(|_| *random.choice(&alphabet).unwrap()).collect::<String>();
    for turn in 0..1000u32 {
        let [bucket, table, object_id, data] = [(); 4].map(|()| text());
        let row = |data| Some(RowRef { key: RowKey(1), table: &table, object_id: &object_id, data });
        let ops = [
            (OpKind::Clear, None),
            (OpKind::Put, row(Some(data.as_bytes()))),
            (OpKind::Move, None),
            (OpKind::Remove, row(None)),
        ];
        let (checksum, has_more) = (turn.wrapping_mul(0x9e37_79b9), turn % 2 == 0);
        let expected = (5..).zip(ops).map(|(id, (op, row))| Op {
            op_id: Id(id),
            op,
            checksum,
            object_type: row.map(|_| table.clone()),
            object_id: row.map(|_| object_id.clone()),
            subkey: row.map(|_| "AAAAAAAAAAAAAAAAAAAAAQ".into()),
            data: row.and_then(|row| row.data).map(|_| data.clone()),
        });
        let expected =
            Data { bucket: bucket.clone(), after: Id(4), data: expected.collect(), has_more, next_after: Id(8) };
        for encoding in ENCODINGS {
            let mut out = b"before".to_vec();
            let mut line = DataLine::begin(&mut out, encoding, &bucket, OpId(4));
            (5..).zip(ops).for_each(|(id, (kind, row))| line.push(WireOp { id: OpId(id), kind, checksum, row }));
            line.finish(has_more);
            assert_eq!(Line::decode(encoding, &out[6..]).unwrap(), Some(Line::Data(expected.clone())));
        }
    }
}

#[test]
fn a_row_of_any_length_is_escaped_as_serde_json_does() {
    let mut random = fastrand::Rng::with_seed(1);
    for length in (0..200).chain(1000..1100).chain([5000]) {
        for plain in [0, 3, 30] {
            let mut letter = || ['"', '\\'].get(random.usize(..2 + plain)).copied().unwrap_or('a');
            let mut text = String::from_iter((0..length).map(|_| letter()));
            if length % 7 == 6 {
                text.insert(random.usize(..=length), '\x01');
            }
            let row = Some(RowRef { key: RowKey(1), table: "t", object_id: "1", data: Some(text.as_bytes()) });
            let mut out = Vec::new();
            DataLine::begin(&mut out, Encoding::Json, "b", OpId(0)).push(WireOp { row, ..WireOp::CLEAR });
            assert!(out.ends_with(format!(r#""data":{}}}"#, serde_json::json!(text)).as_bytes()), "{text:?}");
        }
    }
}

#[test]
fn every_field_of_a_request_is_optional() {
    let nulls = json!({"buckets": null, "parameters": null, "streams": {"include_defaults": null}, "only": 1});
    for body in [json!({}), nulls] {
        assert_eq!(request(body), Ok(StreamRequest::default()));
    }
    assert!(StreamRequest::default().streams.include_defaults);
}

#[test]
fn a_real_number_in_a_request_keeps_every_bit() {
    let mut random = fastrand::Rng::with_seed(3);
    for real in std::iter::repeat_with(|| random.f64() * 1000.0).take(1000) {
        let body = format!(r#"{{"parameters":{{"x":{real}}}}}"#);
        let request: StreamRequest = decode_object(Encoding::Json, body.as_bytes()).unwrap();
        assert_eq!(request.parameters["x"].as_f64(), Some(real));
    }
}

#[test]
fn a_malformed_request_names_the_field() {
    let subscribe = |subscription| json!({"streams": {"subscriptions": [subscription]}});
    let nested = |depth| (0..depth).fold(json!(1), |inner, _| json!({"parameters": inner}));
    assert!(request(nested(MAX_DEPTH)).is_ok());
    for (body, wanted) in [
        (json!([]), "expected an object"),
        (json!({"buckets": 7}), "buckets: "),
        (json!({"buckets": [{"name": "x"}]}), "missing field `after`"),
        (json!({"buckets": [{"name": "x", "after": 5}]}), "buckets[0].after"),
        (json!({"buckets": [{"name": "x", "after": "-1"}]}), "buckets[0].after"),
        (json!({"buckets": [{"name": "x", "after": "9223372036854775808"}]}), "buckets[0].after"),
        (subscribe(json!({"stream": "s", "override_priority": -1})), "priority from 0 to 3"),
        (subscribe(json!({"stream": "s", "parameters": []})), "subscriptions[0].parameters"),
        (nested(MAX_DEPTH + 1), "nested more than"),
    ] {
        let error = request(body).unwrap_err();
        assert!(error.contains(wanted), "{error}");
    }
    let mut deep = Vec::new();
    bson::put_document(&mut deep, &nested(MAX_DEPTH + 1));
    assert!(matches!(decode_object::<StreamRequest>(Encoding::Bson, &deep), Err(DecodeError::TooDeep)));
}

#[test]
fn bson_is_chosen_only_when_preferred() {
    for (accept, wanted) in [
        ("application/vnd.powersync.bson-stream;q=0.9,application/x-ndjson;q=0.8", Encoding::Bson),
        ("application/vnd.powersync.bson-stream, application/x-ndjson", Encoding::Bson),
        ("application/vnd.powersync.bson-stream", Encoding::Bson),
        ("application/x-ndjson, application/vnd.powersync.bson-stream", Encoding::Json),
        ("application/vnd.powersync.bson-stream; q=0", Encoding::Json),
        ("*/*", Encoding::Json),
        ("", Encoding::Json),
    ] {
        assert_eq!(Encoding::negotiate(accept), wanted, "{accept}");
    }
}

const SETUP: &[u8] =
    b"\0\0\0\0\x05\0\0\x01\0\0\0\0\x4e\x20\0\x01\x5f\x90\x10application/json\x10application/bson\0\0\x02{}";
const REQUEST: &[u8] = b"\0\0\0\x01\x19\0\0\0\0\x0a\0\0\x02{}body";
const KEEPALIVE: &[u8] = b"\0\0\0\0\x0c\x80\0\0\0\0\0\0\0\0hi";

#[test]
fn rsocket_frames_match_what_sdks_send_and_expect() {
    let (metadata_encoding, data_encoding, metadata) = (Encoding::Json, Encoding::Bson, &b"{}"[..]);
    for (bytes, frame) in [
        (SETUP, Frame::Setup { lifetime_ms: 90_000, metadata_encoding, data_encoding, metadata }),
        (REQUEST, Frame::RequestStream { stream: 1, credit: 10, metadata, data: b"body" }),
        (KEEPALIVE, Frame::Keepalive { respond: true, data: b"hi" }),
        (b"\0\0\0\x01\x20\0\0\0\0\x01", Frame::RequestN { stream: 1, credit: 1 }),
        (b"\0\0\0\x01\x24\0", Frame::Cancel { stream: 1 }),
    ] {
        assert_eq!(rsocket::decode(bytes), Ok(frame));
    }
    assert_eq!(rsocket::decode(&SETUP[..SETUP.len() - 1]), Err(FrameError::Short));
    assert_eq!(rsocket::payload(1, b"x"), b"\0\0\0\x01\x28\x20x");
    assert_eq!(rsocket::complete(1), b"\0\0\0\x01\x28\x40");
    assert_eq!(rsocket::keepalive_reply(b"hi"), b"\0\0\0\0\x0c\0\0\0\0\0\0\0\0\0hi");
    assert_eq!(rsocket::error(0, ErrorCode::RejectedSetup, "no"), b"\0\0\0\0\x2c\0\0\0\0\x03no");
}

#[test]
fn damaged_input_never_panics() {
    let mut random = fastrand::Rng::with_seed(2);
    let samples = [encoded(Encoding::Json), encoded(Encoding::Bson), SETUP.into(), REQUEST.into(), KEEPALIVE.into()];
    for _ in 0..5000 {
        let mut bytes = random.choice(&samples).unwrap().clone();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..bytes.len());
            bytes[at] = if random.bool() { random.u8(..) } else { random.u8(..20) };
        }
        if random.bool() {
            bytes.truncate(random.usize(..bytes.len()));
        }
        fuzz(&bytes);
    }
}
