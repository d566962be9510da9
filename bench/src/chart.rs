//! Line charts, in a grid, as SVG.

use std::path::Path;

use plotters::{element::DashedPathElement, prelude::*};

pub struct Line {
    pub name: String,
    pub colour: usize,
    pub dashed: bool,
    pub values: Vec<f64>,
}

pub struct Panel {
    pub title: String,
    pub lines: Vec<Line>,
}

const COLOURS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(230, 159, 0), RGBColor(0, 158, 115), RGBColor(204, 121, 167)];

/// Each line has a value for each of `ticks`. Every panel reaches at least to `top`.
pub fn draw(file: &Path, (axis, ticks): (&str, &[String]), top: f64, panels: &[Panel]) {
    let rows = panels.len().div_ceil(2);
    let page = SVGBackend::new(file, (960, 320 * rows as u32)).into_drawing_area();
    page.fill(&WHITE).unwrap();
    for (area, panel) in page.split_evenly((rows, 2)).iter().zip(panels) {
        let top = 1.6 * panel.lines.iter().flat_map(|line| line.values.iter().copied()).fold(top, f64::max);
        let mut chart = ChartBuilder::on(area);
        chart.caption(&panel.title, ("sans-serif", 18)).margin(12).x_label_area_size(36).y_label_area_size(48);
        let mut chart = chart.build_cartesian_2d((0..ticks.len() - 1).into_segmented(), 0.0..top).unwrap();
        let tick = |place: &SegmentValue<usize>| {
            if let SegmentValue::CenterOf(index) = place { ticks[*index].clone() } else { String::new() }
        };
        chart
            .configure_mesh()
            .disable_x_mesh()
            .light_line_style(TRANSPARENT)
            .x_desc(axis)
            .x_label_formatter(&tick)
            .draw()
            .unwrap();
        for line in &panel.lines {
            let (style, dash) = (COLOURS[line.colour].stroke_width(2), if line.dashed { 6 } else { 30 });
            let points = line.values.iter().enumerate().map(|(index, &value)| (SegmentValue::CenterOf(index), value));
            let drawn = match line.dashed {
                true => chart.draw_series(DashedLineSeries::new(points, dash, 5, style)),
                false => chart.draw_series(LineSeries::new(points, style)),
            };
            drawn
                .unwrap()
                .label(&line.name)
                .legend(move |(x, y)| DashedPathElement::new([(x, y), (x + 20, y)], dash, 5, style));
        }
        chart.configure_series_labels().position(SeriesLabelPosition::UpperLeft).draw().unwrap();
    }
    page.present().unwrap();
    println!("drew {}", file.display());
}
