//! One row of the report, which holds each runtime's samples for a workload and the ratios between
//! them, and the functions that time a command.

use std::fmt;
use std::process::Command;
use std::time::Instant;

use wasmlsm_e2e::{Outcome, paths};

/// A label, and a function that takes one sample.
pub type Sampler<'a> = (String, Box<dyn FnMut() -> f64 + 'a>);

pub struct Row {
    pub work: String,
    pub unit: &'static str,
    /// One series for each runtime.
    pub series: Vec<Series>,
    pub ratios: Vec<Ratio>,
    pub is_charted: bool,
}

pub struct Series {
    pub name: String,
    /// The samples, in the order in which they were taken.
    pub samples: Vec<f64>,
}

/// The series `of`, divided by the series `to`.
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

    /// Calls each sampler once per round. Each round starts with a different sampler, so that none
    /// benefits from its position.
    pub fn alternate(
        work: &str,
        unit: &'static str,
        rounds: usize,
        mut samplers: Vec<Sampler>,
    ) -> Self {
        let mut samples = vec![Vec::new(); samplers.len()];
        for round in 0..rounds {
            for index in (0..samples.len()).cycle().skip(round).take(samplers.len()) {
                samples[index].push(samplers[index].1());
            }
        }
        let series =
            samplers.iter().zip(samples).map(|((name, _), values)| Series::new(name, values));
        Self::new(work, unit, series.collect())
    }

    /// Like [`Self::alternate`], after one unrecorded round that fills the caches.
    pub fn warm(work: &str, unit: &'static str, rounds: usize, mut samplers: Vec<Sampler>) -> Self {
        samplers.iter_mut().for_each(|(_, sample)| _ = sample());
        Self::alternate(work, unit, rounds, samplers)
    }

    fn find(&self, name: &str) -> Option<&Series> {
        self.series.iter().find(|series| series.name == name)
    }

    pub fn median(&self, name: &str) -> Option<f64> {
        Some(self.find(name)?.quantile(2))
    }

    /// Adds the ratio of the two medians, if both series were measured.
    pub fn ratio(self, of: &str, to: &str, target: Target) -> Self {
        let value = self.median(of).zip(self.median(to)).map(|(of, to)| of / to);
        self.with_ratio(of, to, value, target)
    }

    /// Adds the median of the ratios of each round, for samples that were taken at the same time.
    pub fn paired_ratio(self, of: &str, to: &str, target: Target) -> Self {
        let value = self.find(of).zip(self.find(to)).map(|(of, to)| {
            let ratios = of.samples.iter().zip(&to.samples).map(|(of, to)| of / to);
            Series::new("", ratios.collect()).quantile(2)
        });
        self.with_ratio(of, to, value, target)
    }

    fn with_ratio(mut self, of: &str, to: &str, value: Option<f64>, target: Target) -> Self {
        let ratio = |value| Ratio { of: of.into(), to: to.into(), value, target };
        self.ratios.extend(value.map(ratio));
        self
    }

    pub fn charted(self) -> Self {
        Self { is_charted: true, ..self }
    }
}

impl Series {
    pub fn new(name: &str, samples: Vec<f64>) -> Self {
        Self { name: name.into(), samples }
    }

    /// Returns a quartile: 1 is the lower quartile, 2 the median and 3 the upper quartile.
    pub fn quantile(&self, quarters: usize) -> f64 {
        let mut sorted = self.samples.clone();
        sorted.sort_by(f64::total_cmp);
        let position = (sorted.len() - 1) * quarters;
        f64::midpoint(sorted[position / 4], sorted[position.div_ceil(4)])
    }
}

impl Ratio {
    pub fn is_met(&self) -> Option<bool> {
        match self.target {
            Target::AtMost(max) => Some(self.value <= max),
            Target::AtLeast(min) => Some(self.value >= min),
            Target::Unset => None,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtMost(max) => write!(f, "at most {max}"),
            Self::AtLeast(min) => write!(f, "at least {min}"),
            Self::Unset => Ok(()),
        }
    }
}

pub fn sampler<'a>(name: &str, sample: impl FnMut() -> f64 + 'a) -> Sampler<'a> {
    (name.into(), Box::new(sample))
}

/// Runs `args` directly, without the harness's `timeout` wrapper. Returns the elapsed milliseconds
/// and the outcome.
pub fn try_timed(args: &[impl AsRef<str>]) -> (f64, Outcome) {
    let mut command = Command::new(args[0].as_ref());
    command.args(args[1..].iter().map(AsRef::as_ref)).env("PATH", paths::search_path());
    let start = Instant::now();
    let output = command.output().expect("the program starts");
    (start.elapsed().as_secs_f64() * 1e3, output.into())
}

/// Runs `args` and asserts success. Returns the elapsed milliseconds and stdout.
pub fn timed(args: &[impl AsRef<str>]) -> (f64, String) {
    let (elapsed, outcome) = try_timed(args);
    (elapsed, outcome.ok().into())
}

/// Parses the number in a probe's `ok NUMBER` answer.
pub fn parse_probe_number(output: &str) -> f64 {
    let number = output.strip_prefix("ok ").and_then(|value| value.parse().ok());
    number.unwrap_or_else(|| panic!("unexpected answer from the probe: {output}"))
}
