//! How `generate explain` looks.

use std::io::IsTerminal;

use next_token::explain::{Explanation, Row};

use super::table::Table;

const BAR_WIDTH: f64 = 16.0;

/// A column for each stage of the sampler, then what it all came to.
pub fn stages(step: &Explanation) -> String {
    let penalises = step.rows.iter().any(|row| row.penalised != row.logit);
    let line = |name: String, logits: [String; 3], figures: [String; 6], bar: String| {
        let [logit, penalised, scaled] = logits;
        [name, logit]
            .into_iter()
            .chain(penalises.then_some(penalised))
            .chain([scaled])
            .chain(figures)
            .chain([bar])
    };
    let headings = line(
        "<token".into(),
        ["logit", "penalised", "logit/T"].map(String::from),
        ["exp", "probability", "cumulative", "<removed by", "renormalised", "draw"].map(String::from),
        "<".into(),
    );
    let headings: Vec<_> = headings.collect();
    let mut table = Table::new(&headings.iter().map(String::as_str).collect::<Vec<_>>());
    let if_kept = |share: f64, kept: bool| if kept { format!("{share:.4}") } else { String::new() };
    for row in &step.rows {
        let &Row { logit, penalised, scaled, exponential, probability, cumulative, removed_by, .. } = row;
        let figures = [
            format!("{exponential:.3}"),
            format!("{probability:.4}"),
            format!("{cumulative:.4}"),
            removed_by.unwrap_or_default().replace('_', "-"),
            if_kept(row.renormalised, removed_by.is_none()),
            row.draw.map(|draw| format!("{draw:.2}")).unwrap_or_default()
                + if row.id == step.picked.id { " <" } else { "  " },
        ];
        let logits = [f64::from(logit), f64::from(penalised), scaled].map(|value| format!("{value:.3}"));
        table.push(line(
            row.token.clone(),
            logits,
            figures,
            bar(probability / step.rows[0].probability, removed_by.is_none()),
        ));
    }
    let (rest, none) = (&step.rest, String::new);
    if rest.tokens > 0 {
        let removed =
            Some(rest.tokens - rest.kept).filter(|&count| count > 0).map(|count| format!("({count})"));
        let (exponential, probability) =
            (format!("{:.3}", rest.exponential), format!("{:.4}", rest.probability));
        let figures = [
            exponential,
            probability,
            "1.0000".into(),
            removed.unwrap_or_default(),
            if_kept(rest.renormalised, rest.kept > 0),
            none(),
        ];
        table.push(line(format!("({} others)", rest.tokens), Default::default(), figures, none()));
    }
    table.push(line(
        "(sum)".into(),
        Default::default(),
        [format!("{:.3}", step.sum), none(), none(), none(), none(), none()],
        none(),
    ));

    let mut notes = Vec::new();
    if step.subtracted != 0.0 {
        let fate = if step.subtracted > 0.0 { "overflow" } else { "vanish" };
        notes.push(format!("Plain exponentials would {fate}, so the maximum, {:.3}, is subtracted first. The probabilities are the same.", step.subtracted));
    }
    let stay = if step.kept.len() == 1 { "token stays" } else { "tokens stay" };
    notes.push(format!(
        "{} {stay}, with mass {:.4}. The entropy before the cut is {:.2} bits.",
        step.kept.len(),
        step.kept_mass,
        step.entropy
    ));
    notes.push(match step.temperature {
        0.0 => format!(
            "Temperature 0 picks the largest logit, {}. The figures are those of temperature 1.",
            step.picked.token
        ),
        _ => format!(
            "The draw adds the seed's noise to each log-probability, and picks the largest: {}",
            step.picked.token
        ),
    });
    format!("{table}\n{}\n", notes.join("\n"))
}

/// A column of probabilities for each temperature.
pub fn side_by_side(steps: &[Explanation], rows: usize) -> String {
    let headings: Vec<_> = steps.iter().map(|step| format!("T = {}", step.temperature)).collect();
    let mut table =
        Table::new(&std::iter::once("<token").chain(headings.iter().map(String::as_str)).collect::<Vec<_>>());
    let mut add = |name: &str, cell: &dyn Fn(&Explanation) -> String| {
        table.push(std::iter::once(name.to_owned()).chain(steps.iter().map(cell)));
    };
    for (index, row) in steps[0].rows.iter().enumerate().take(rows) {
        add(&row.token, &|step| match (step.temperature, index) {
            (0.0, _) => format!("{:.4}", step.rows[index].renormalised),
            _ => format!("{:.4}", step.rows[index].probability),
        });
    }
    add("(entropy, bits)", &|step| {
        format!("{:.2}", if step.temperature == 0.0 { 0.0 } else { step.entropy })
    });
    add("(tokens that stay)", &|step| step.kept.len().to_string());
    add("(picked)", &|step| step.picked.token.clone());
    table.to_string()
}

fn bar(share: f64, kept: bool) -> String {
    let length = if std::io::stdout().is_terminal() { (share * BAR_WIDTH).round() as usize } else { 0 };
    match (length, kept) {
        (0, _) => String::new(),
        (_, true) => console::style("█".repeat(length)).cyan().to_string(),
        (_, false) => "░".repeat(length),
    }
}
