//! Draws each result as a share of its target.

use crate::standard::Figure;

const LEFT: f64 = 230.0;
const TARGET_WIDTH: f64 = 360.0;
const ROW: usize = 28;

pub fn draw(rows: usize, figures: &[Figure]) -> String {
    let (height, line) = (figures.len() * ROW + 70, LEFT + TARGET_WIDTH);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='720' height='{height}' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='#fff'/>\n\
         <text x='12' y='24' font-weight='bold'>Each result as a share of its target, at {rows} rows. \
         Shorter is better.</text>\n\
         <path d='M{line} 40V{}' stroke='#b3261e' stroke-dasharray='4 3'/>\n",
        height - 14
    );
    for (index, Figure { work, unit, floor, result, target, .. }) in figures.iter().enumerate() {
        let (top, width) = (48 + index * ROW, TARGET_WIDTH * (result / target).min(1.3));
        let (unit, digits) = if floor.is_some() { ("×".to_owned(), 2) } else { (format!(" {unit}"), 0) };
        let text = top + 14;
        svg += &format!(
            "<text x='{}' y='{text}' text-anchor='end'>{work}</text>\
             <rect x='{LEFT}' y='{top}' width='{width:.0}' height='19' fill='#9cc3e6'/>\
             <text x='{}' y='{text}'>{result:.digits$}{unit}</text>\
             <text x='{}' y='{text}' fill='#b3261e'>target {target}{unit}</text>\n",
            LEFT - 10.0,
            LEFT + 6.0,
            line + 8.0
        );
    }
    svg + "</svg>\n"
}
