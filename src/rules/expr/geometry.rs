//! PostGIS geometries, from WKB or EWKB to WKT and GeoJSON.
//!
//! Invariant: counts in the input are never trusted. Reading stops at the first byte that is missing.

use super::text::unhex;
use super::{EvalError, Function, Outcome};
use crate::codec::Reader;
use crate::value::Value;

const MAX_DEPTH: usize = 16;
const NAMES: [&str; 7] =
    ["Point", "LineString", "Polygon", "MultiPoint", "MultiLineString", "MultiPolygon", "GeometryCollection"];

struct Geometry {
    name: &'static str,
    has_z: bool,
    has_m: bool,
    body: Body,
}

enum Body {
    /// No numbers for an empty point.
    Position(Vec<f64>),
    List(Vec<Body>),
    Collection(Vec<Geometry>),
}

pub fn apply(function: Function, value: Value<'_>) -> Outcome<'static> {
    let bytes = match value {
        Value::Blob(bytes) => Some(bytes),
        Value::Text(text) => unhex(&text).map(Into::into),
        _ => None,
    };
    let geometry = bytes.and_then(|bytes| read(&mut Reader(&bytes), 0)).ok_or(EvalError::MalformedGeometry)?;
    Ok(match (function, &geometry.body) {
        (Function::StAsText, _) => Value::Text(geometry.wkt().into()),
        (Function::StAsGeoJson, _) => Value::Text(geometry.geojson().into()),
        (_, Body::Position(numbers)) => {
            numbers.get(usize::from(function == Function::StY)).map_or(Value::Null, |number| Value::Real(*number))
        }
        _ => Value::Null,
    })
}

struct Numbers<'a, 'b> {
    reader: &'a mut Reader<'b>,
    little_endian: bool,
}

impl Numbers<'_, '_> {
    fn bytes<const N: usize>(&mut self) -> Option<[u8; N]> {
        let mut bytes = self.reader.array().ok()?;
        if self.little_endian {
            bytes.reverse();
        }
        Some(bytes)
    }

    fn integer(&mut self) -> Option<u32> {
        self.bytes().map(u32::from_be_bytes)
    }

    /// Positions within `lists` levels of counted lists.
    fn body(&mut self, lists: u32, dimensions: usize) -> Option<Body> {
        if lists > 0 {
            return (0..self.integer()?)
                .map(|_| self.body(lists - 1, dimensions))
                .collect::<Option<_>>()
                .map(Body::List);
        }
        let numbers: Vec<_> = (0..dimensions).map(|_| self.bytes().map(f64::from_be_bytes)).collect::<Option<_>>()?;
        Some(Body::Position(if numbers[..2].iter().all(|number| number.is_nan()) { Vec::new() } else { numbers }))
    }
}

fn read(reader: &mut Reader<'_>, depth: usize) -> Option<Geometry> {
    let little_endian = reader.byte().ok().filter(|order| *order <= 1 && depth < MAX_DEPTH)? == 1;
    let mut numbers = Numbers { reader, little_endian };
    let header = numbers.integer()?;
    if header & 0x2000_0000 != 0 {
        numbers.integer()?; // The SRID.
    }
    // EWKB flags extra dimensions in the top bits; ISO WKB adds thousands to the type.
    let (thousands, kind) = ((header & 0xffff) / 1000, (header & 0xffff) % 1000);
    let (has_z, has_m) =
        (header & 0x8000_0000 != 0 || thousands & 1 != 0, header & 0x4000_0000 != 0 || thousands & 2 != 0);
    let name = NAMES.get(kind.checked_sub(1)? as usize)?;
    let body = if kind <= 3 {
        numbers.body(kind - 1, 2 + usize::from(has_z) + usize::from(has_m))?
    } else {
        let members: Vec<_> =
            (0..numbers.integer()?).map(|_| read(numbers.reader, depth + 1)).collect::<Option<_>>()?;
        if kind == 7 { Body::Collection(members) } else { Body::List(members.into_iter().map(|m| m.body).collect()) }
    };
    Some(Geometry { name, has_z, has_m, body })
}

fn join<T>(items: &[T], separator: &str, each: impl Fn(&T) -> String) -> String {
    items.iter().map(each).collect::<Vec<_>>().join(separator)
}

fn number(value: &f64) -> String {
    ryu_js::Buffer::new().format(*value).to_owned()
}

impl Geometry {
    fn wkt(&self) -> String {
        let dimensions = ["", " Z", " M", " ZM"][usize::from(self.has_z) + 2 * usize::from(self.has_m)];
        let body = match (self.body.wkt(), &self.body) {
            (empty, _) if empty == "EMPTY" => empty,
            (position, Body::Position(_)) => format!("({position})"),
            (list, _) => list,
        };
        let gap = if dimensions.is_empty() && body != "EMPTY" { "" } else { " " };
        format!("{}{dimensions}{gap}{body}", self.name.to_uppercase())
    }

    fn geojson(&self) -> String {
        let key = if matches!(self.body, Body::Collection(_)) { "geometries" } else { "coordinates" };
        format!(r#"{{"type":"{}","{key}":{}}}"#, self.name, self.body.geojson(2 + usize::from(self.has_z)))
    }
}

impl Body {
    fn wkt(&self) -> String {
        let inner = match self {
            Body::Position(numbers) if !numbers.is_empty() => return join(numbers, " ", number),
            Body::Position(_) => String::new(),
            Body::List(items) => join(items, ",", Body::wkt),
            Body::Collection(members) => join(members, ",", Geometry::wkt),
        };
        if inner.is_empty() { "EMPTY".to_owned() } else { format!("({inner})") }
    }

    /// GeoJSON has no place for a measure, nor JSON for a number that is not finite.
    fn geojson(&self, dimensions: usize) -> String {
        let finite = |value: &f64| if value.is_finite() { number(value) } else { "null".to_owned() };
        let inner = match self {
            Body::Position(numbers) => join(&numbers[..dimensions.min(numbers.len())], ",", finite),
            Body::List(items) => join(items, ",", |item| item.geojson(dimensions)),
            Body::Collection(members) => join(members, ",", Geometry::geojson),
        };
        format!("[{inner}]")
    }
}
