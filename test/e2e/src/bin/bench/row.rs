//! One kind of work: each contender's samples, and the ratios that matter.

use std::fmt;
use std::process::Command;
use std::time::Instant;

use wasmlsm_e2e::{Outcome, node};

/// A contender's name, and what takes one sample of it.
pub type Sampler<'a> = (String, Box<dyn FnMut() -> f64 + 'a>);

pub struct Row {
    pub work: String,
    pub unit: &'static str,
    /// Each in ascending order.
    pub series: Vec<Series>,
    pub ratios: Vec<Ratio>,
    pub is_charted: bool,
}

pub struct Series {
    pub name: String,
    pub samples: Vec<f64>,
}

/// Of two medians.
pub struct Ratio {
    pub of: String,
    pub to: String,
    pub value: f64,
    pub target: Target,
}

#[derive(Clone, Copy)]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
    Unset,
}

impl Row {
    pub fn new(work: &str, unit: &'static str, series: Vec<Series>) -> Self {
        Self { work: work.into(), unit, series, ratios: Vec::new(), is_charted: false }
    }

    /// Samples each in turn, and starts each round with another.
    pub fn alternate(work: &str, unit: &'static str, rounds: usize, mut all: Vec<Sampler>) -> Self {
        let mut samples = vec![Vec::new(); all.len()];
        for round in 0..rounds {
            for index in (0..samples.len()).cycle().skip(round).take(all.len()) {
                samples[index].push(all[index].1());
            }
        }
        let series = all.iter().zip(samples).map(|((name, _), own)| Series::new(name, own));
        Self::new(work, unit, series.collect())
    }

    /// The same after a round that does not count, which fills the caches.
    pub fn warm(work: &str, unit: &'static str, rounds: usize, mut all: Vec<Sampler>) -> Self {
        all.iter_mut().for_each(|(_, sample)| _ = sample());
        Self::alternate(work, unit, rounds, all)
    }

    pub fn median(&self, name: &str) -> Option<f64> {
        Some(self.series.iter().find(|own| own.name == name)?.quantile(2))
    }

    /// Adds that ratio, if both took part.
    pub fn ratio(mut self, of: &str, to: &str, target: Target) -> Self {
        let value = self.median(of).zip(self.median(to)).map(|(of, to)| of / to);
        self.ratios.extend(value.map(|value| Ratio {
            of: of.into(),
            to: to.into(),
            value,
            target,
        }));
        self
    }

    pub fn charted(self) -> Self {
        Self { is_charted: true, ..self }
    }
}

impl Series {
    pub fn new(name: &str, mut samples: Vec<f64>) -> Self {
        samples.sort_by(f64::total_cmp);
        Self { name: name.into(), samples }
    }

    /// That many quarters of the way up: 2 is the median.
    pub fn quantile(&self, quarters: usize) -> f64 {
        let place = (self.samples.len() - 1) * quarters;
        f64::midpoint(self.samples[place / 4], self.samples[place.div_ceil(4)])
    }
}

impl Ratio {
    pub fn is_met(&self) -> Option<bool> {
        match self.target {
            Target::AtMost(most) => Some(self.value <= most),
            Target::AtLeast(least) => Some(self.value >= least),
            Target::Unset => None,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtMost(most) => write!(f, "at most {most}"),
            Self::AtLeast(least) => write!(f, "at least {least}"),
            Self::Unset => Ok(()),
        }
    }
}

pub fn sampler<'a>(name: &str, sample: impl FnMut() -> f64 + 'a) -> Sampler<'a> {
    (name.into(), Box::new(sample))
}

/// Runs `words` with no wrapper, and returns the milliseconds with the outcome.
pub fn attempt(words: &[impl AsRef<str>]) -> (f64, Outcome) {
    let mut command = Command::new(words[0].as_ref());
    command.args(words[1..].iter().map(AsRef::as_ref)).env("PATH", node::search_path());
    let start = Instant::now();
    let output = command.output().expect("the program starts");
    (start.elapsed().as_secs_f64() * 1e3, output.into())
}

/// Runs `words`, which must succeed, and returns the milliseconds with the output.
pub fn timed(words: &[impl AsRef<str>]) -> (f64, String) {
    let (spent, outcome) = attempt(words);
    (spent, outcome.ok().into())
}

/// The number in a probe's answer.
pub fn answer(output: &str) -> f64 {
    let number = output.strip_prefix("ok ").and_then(|own| own.parse().ok());
    number.unwrap_or_else(|| panic!("the probe said: {output}"))
}
