//! How far one model's next-token distributions are from another's.

#[derive(Debug, Default)]
pub struct Distance {
    rows: f64,
    kl: f64,
    same_top: f64,
}

impl Distance {
    pub fn add(&mut self, expected: &[Vec<f32>], actual: &[Vec<f32>]) {
        assert_eq!(expected.len(), actual.len());
        for (expected, actual) in expected.iter().zip(actual) {
            let ((top, p), (other_top, q)) = (log_softmax(expected), log_softmax(actual));
            self.kl += p.iter().zip(q).map(|(p, q)| p.exp() * (p - q)).sum::<f64>();
            self.same_top += f64::from(top == other_top);
            self.rows += 1.0;
        }
    }

    pub fn mean_kl(&self) -> f64 {
        self.kl / self.rows
    }

    pub fn same_top_token(&self) -> f64 {
        self.same_top / self.rows
    }
}

/// The top token, and every token's log-probability.
fn log_softmax(logits: &[f32]) -> (usize, Vec<f64>) {
    let top = (0..logits.len()).fold(0, |top, id| if logits[id] > logits[top] { id } else { top });
    let shifted = || logits.iter().map(|&logit| f64::from(logit) - f64::from(logits[top]));
    let log_total = shifted().map(f64::exp).sum::<f64>().ln();
    (top, shifted().map(|logit| logit - log_total).collect())
}
