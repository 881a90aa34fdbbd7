//! `generate explain`.

use crate::harness::*;

const WEATHER: &str =
    "explain --logits beautiful=3.5,rainy=2.0,cold=1.8,unusual=0.9,enormous=-0.5 --temperature 0.7";

#[test]
fn the_table_has_every_figure_of_the_worked_example() {
    let table = generate(WEATHER).run().text();
    let figures = "5.000 2.857 2.571 1.286 -0.714 148.413 17.412 13.085 3.617 0.490 183.016 0.8109 0.0951 0.0715 0.0198 0.0027";
    figures.split(' ').for_each(|figure| {
        assert!(table.split_whitespace().any(|word| word == figure), "{figure} in {table}")
    });
    assert!(!table.contains("subtracted") && !table.contains(['█', '\x1b']));
}

#[test]
fn json_lists_the_kept_tokens_renormalised() {
    let step = generate(WEATHER).arg("--top-p=0.9").arg("--format=json").run().records().remove(0);
    let kept: Vec<_> = step["kept"]
        .as_array()
        .unwrap()
        .iter()
        .map(|kept| format!("{} {:.3}", kept["token"], kept["probability"].as_f64().unwrap()))
        .collect();
    assert_eq!(kept, ["\"beautiful\" 0.895", "\"rainy\" 0.105"]);
    assert_eq!(step["rows"][2]["removed_by"], "top_p");
}

#[test]
fn extreme_logits_have_their_maximum_subtracted() {
    for logits in ["1000,999", "-1000,-1001"] {
        let table = generate("explain --logits").arg(logits).run().text();
        assert!(
            table.contains("subtracted") && table.contains("0.7311") && !table.contains("NaN"),
            "{table}"
        );
    }
}

#[test]
fn paris_keeps_126_tokens_and_draws_what_generate_draws() {
    let flags = "--temperature 0.7 --top-p 0.9 --seed 3 --format json";
    let steps = generate(&format!("explain --steps 6 {flags}")).prompt(PARIS).run().records();
    let first = &steps[0];
    assert_eq!(
        (first["kept"].as_array().unwrap().len(), &first["rows"][0]["token"]),
        (126, &" getting".into())
    );
    for (figure, expected) in [
        (&first["kept_mass"], 0.9006),
        (&first["rows"][0]["probability"], 0.0803),
        (&first["rows"][1]["probability"], 0.0727),
    ] {
        assert!((figure.as_f64().unwrap() - expected).abs() < 1e-4, "{figure}");
    }
    let picked: serde_json::Value = steps.iter().map(|step| step["picked"]["id"].clone()).collect();
    assert_eq!(picked, generate(&format!("-n 6 {flags}")).prompt(PARIS).run().records()[0]["token_ids"]);
}

#[test]
fn penalties_bans_and_odd_tokens_are_visible() {
    let table =
        tiny("explain --prompt the --rows 280 --logit-bias 5=-inf --repetition-penalty 2 --eta-cutoff 0.5")
            .run()
            .text();
    for shown in ["penalised", "ban", "eta-cutoff", "␣the", "\\n", "\\xe2", "\\u{1b}"] {
        assert!(table.contains(shown), "{shown}");
    }
}

#[test]
fn temperatures_stand_side_by_side() {
    let table =
        generate("explain --logits 2.1,1.3,0.2,-0.4,-1.2 --temperatures 0.5,1 --top-p 0.9").run().text();
    let rows: Vec<String> =
        table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    assert!(
        rows.contains(&"0 0.8114 0.5821".into()) && rows.contains(&"(tokens that stay) 2 3".into()),
        "{table}"
    );
}

#[test]
fn beams_are_refused_by_their_own_name() {
    tiny("explain --num-beams 3").prompt("the").run().fails(2, "--num-beams cannot be explained");
}
