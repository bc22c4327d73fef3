//! The figures as text and as a chart.

use std::fmt::Write;

use crate::drivers::{FLOOR, Figures, METERED, OTTLA, RELEASE};

pub struct Row {
    pub name: String,
    pub clients: Vec<(&'static str, Figures)>,
}

impl Row {
    pub fn print(&self) {
        println!("{}", self.name);
        for (client, figures) in &self.clients {
            let Some(cpu) = figures.get("cpu_ns") else {
                println!("  {client:17} {figures:.2?}");
                continue;
            };
            let (rate, mib) = (1e3 / figures["wall_ns"], figures["mib"]);
            println!(
                "  {client:17} {cpu:6.0} ns of CPU per record {rate:7.3} M records/s {mib:5.0} MiB"
            );
        }
        for (ours, released) in [(OTTLA, RELEASE), (METERED, RELEASE)] {
            let change =
                |figure| Some(100.0 * (self.of(ours, figure)? / self.of(released, figure)? - 1.0));
            if let [Some(cpu), Some(time)] = ["cpu_ns", "wall_ns"].map(change) {
                println!("  {ours} against the last release: CPU {cpu:+.1}%, time {time:+.1}%");
            }
        }
        let ratio = |figure| Some(self.best_peer(figure)?.1 / self.of(OTTLA, figure)?);
        if let [Some(cpu), Some(rate), Some(memory)] = ["cpu_ns", "wall_ns", "mib"].map(ratio) {
            println!(
                "  ottla against the best peer in each: CPU {cpu:.2}x, rate {rate:.2}x, memory {memory:.2}x"
            );
        }
    }

    fn of(&self, client: &str, figure: &str) -> Option<f64> {
        self.clients
            .iter()
            .find(|(name, _)| *name == client)?
            .1
            .get(figure)
            .copied()
    }

    fn best_peer(&self, figure: &str) -> Option<(&'static str, f64)> {
        let peers = self
            .clients
            .iter()
            .filter(|(client, _)| !client.starts_with(OTTLA) && ![RELEASE, FLOOR].contains(client));
        peers
            .filter_map(|(client, figures)| Some((*client, *figures.get(figure)?)))
            .min_by(|a, b| a.1.total_cmp(&b.1))
    }
}

/// Three bars a job: the best peer at full width, ottla, and the floor.
pub fn chart(rows: &[Row]) -> String {
    let (mut shapes, mut y) = (String::new(), 36);
    for row in rows {
        let (Some(peer), Some(ours), Some(floor)) = (
            row.best_peer("cpu_ns"),
            row.of(OTTLA, "cpu_ns"),
            row.of(FLOOR, "cpu_ns"),
        ) else {
            continue;
        };
        _ = writeln!(shapes, r#"<text x="8" y="{}">{}</text>"#, y + 25, row.name);
        for ((client, cpu), colour) in [
            (peer, "#999"),
            ((OTTLA, ours), "#d60"),
            ((FLOOR, floor), "#ddd"),
        ] {
            let width = (400.0 * cpu / peer.1).round();
            _ = write!(
                shapes,
                r#"<rect x="110" y="{y}" width="{width}" height="12" fill="{colour}"/>"#
            );
            _ = writeln!(
                shapes,
                r#"<text x="{}" y="{}">{client} {cpu:.0}</text>"#,
                width + 115.0,
                y + 10
            );
            y += 14;
        }
        y += 10;
    }
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="630" height="{y}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/>
<text x="8" y="20" font-weight="bold">Nanoseconds of CPU per record; shorter is better</text>
{shapes}</svg>
"#
    )
}
