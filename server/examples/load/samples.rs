use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

/// Measured times, by what was timed.
#[derive(Default)]
pub struct Samples(Mutex<BTreeMap<&'static str, Vec<Duration>>>);

impl Samples {
    pub fn add(&self, name: &'static str, time: Duration) {
        self.0.lock().expect("no holder panics").entry(name).or_default().push(time);
    }

    pub fn count(&self, name: &str) -> usize {
        self.0.lock().expect("no holder panics").get(name).map_or(0, Vec::len)
    }

    /// Prints a line for each name that starts with `group`, and one for them all. True if its p99 is under `goal`.
    pub fn report(&self, group: &str, goal: Duration) -> bool {
        let samples = self.0.lock().expect("no holder panics");
        let members: Vec<_> = samples.iter().filter(|(name, _)| name.starts_with(group)).collect();
        let p99 = print_line(group, members.iter().flat_map(|(_, times)| times.iter().copied()).collect());
        for (name, times) in members.iter().filter(|_| members.len() > 1) {
            print_line(&format!("  {name}"), times.to_vec());
        }
        let met = p99.is_some_and(|p99| p99 < goal);
        println!("  goal of {goal:?} at p99: {}", if met { "met" } else { "MISSED" });
        met
    }
}

/// Gives the 99th percentile.
fn print_line(name: &str, mut times: Vec<Duration>) -> Option<Duration> {
    times.sort();
    let percentile = |percent: usize| times.get((times.len() * percent).div_ceil(100).checked_sub(1)?).copied();
    let [p50, p99, most] = [percentile(50)?, percentile(99)?, percentile(100)?].map(|time| time.as_secs_f64() * 1e3);
    println!("{name:<26} n={:<7} p50 {p50:7.1} ms   p99 {p99:7.1} ms   max {most:7.1} ms", times.len());
    percentile(99)
}
