//! A team of threads for jobs that last microseconds.
//!
//! A forward pass is about a hundred such jobs, too short for a pool that sleeps between them.
//! Workers spin briefly, then yield, then park. The caller works too and never waits for a
//! worker that has not arrived, so a busy machine costs its share of time and no more.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// The gate's bits: the job's number, whether workers may join it, and how many are inside.
const JOB: u64 = 1 << 32;
const OPEN: u64 = 1 << 31;
const INSIDE: u64 = OPEN - 1;

const SPINS: usize = 200;
const YIELD_FOR: Duration = Duration::from_micros(1000);

type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// One thread's run of tasks. Neighbouring tasks read neighbouring memory, so each thread
/// finishes its own run before it helps with the others.
#[derive(Default)]
#[repr(align(128))]
struct Share {
    next: AtomicUsize,
    end: AtomicUsize,
}

#[derive(Default)]
struct Shared {
    gate: AtomicU64,
    job: AtomicPtr<Job<'static>>,
    shares: Vec<Share>,
    parked: AtomicUsize,
    panicked: AtomicBool,
    quit: AtomicBool,
}

pub struct Team {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

impl Team {
    /// A team of `threads`, the caller among them.
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let shares = (0..threads.max(1)).map(|_| Share::default()).collect();
        let shared = Arc::new(Shared { shares, ..Shared::default() });
        let mut team = Self { shared, workers: Vec::new() };
        for member in 1..threads {
            let shared = team.shared.clone();
            team.workers.push(thread::Builder::new().spawn(move || shared.serve(member))?);
        }
        Ok(team)
    }

    pub fn threads(&self) -> usize {
        self.shared.shares.len()
    }

    /// Calls `work` on each item.
    pub fn for_each<T: Send>(&mut self, items: &mut [T], work: impl Fn(&mut T) + Sync) {
        let start = AtomicPtr::new(items.as_mut_ptr());
        // SAFETY: each index is in bounds and handed out once, while `items` is borrowed.
        self.run(items.len(), &|index| work(unsafe { &mut *start.load(Relaxed).add(index) }));
    }

    /// Calls `work` on each item and returns the results in order.
    pub fn map<T: Send, U: Send>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        work: impl Fn(T) -> U + Sync,
    ) -> Vec<U> {
        let mut slots: Vec<_> = items.into_iter().map(|item| (Some(item), None)).collect();
        self.for_each(&mut slots, |(item, result)| *result = item.take().map(&work));
        slots.into_iter().filter_map(|(_, result)| result).collect()
    }

    /// Cuts a row-major matrix into `bands` of rows and columns of `cell_width`, and calls `work`
    /// on each cell of the given `columns`.
    pub fn for_each_cell<T: Send>(
        &mut self,
        matrix: &mut [T],
        (width, cell_width): (usize, usize),
        (bands, columns): (&[Range<usize>], &[usize]),
        work: impl Fn(Cell<'_, T>) + Sync,
    ) {
        assert!(bands.windows(2).all(|pair| pair[0].end <= pair[1].start));
        assert!(bands.iter().all(|rows| rows.start <= rows.end && rows.end <= matrix.len() / width));
        assert!(columns.is_sorted_by(|a, b| a < b) && columns.last() < Some(&(width / cell_width)));
        let start = AtomicPtr::new(matrix.as_mut_ptr());
        self.run(columns.len() * bands.len(), &|task| {
            let (column, band) = (columns[task / bands.len()], task % bands.len());
            let (start, rows) = (start.load(Relaxed), bands[band].clone());
            work(Cell { column, band, rows, start, width, cell_width, matrix: PhantomData });
        });
    }

    /// Calls `job` once with each number below `tasks`, and returns when all calls have.
    fn run(&mut self, tasks: usize, job: Job<'_>) {
        if tasks <= 1 || self.workers.is_empty() {
            return (0..tasks).for_each(job);
        }
        let (shared, threads) = (&*self.shared, self.threads());
        for (member, share) in shared.shares.iter().enumerate() {
            share.next.store((tasks * member).div_ceil(threads), Relaxed);
            share.end.store((tasks * (member + 1)).div_ceil(threads), Relaxed);
        }
        shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        shared.gate.fetch_add(JOB | OPEN, SeqCst);
        if shared.parked.load(SeqCst) > 0 {
            self.workers.iter().for_each(|worker| worker.thread().unpark());
        }
        shared.work(0, job);
        shared.gate.fetch_and(!OPEN, SeqCst);
        while !wait_briefly(|| shared.gate.load(SeqCst) & INSIDE == 0) {
            // The straggler has lost its core: sleeping lets it have this one.
            thread::sleep(Duration::from_micros(50));
        }
        assert!(!shared.panicked.swap(false, Relaxed), "a task panicked");
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        self.shared.quit.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            worker.join().ok();
        }
    }
}

impl Shared {
    fn serve(&self, member: usize) {
        let mut finished = 0;
        while !self.quit.load(SeqCst) {
            let is_new = move |gate: u64| gate & OPEN != 0 && gate / JOB != finished;
            if !wait_briefly(|| is_new(self.gate.load(SeqCst)) || self.quit.load(Relaxed)) {
                self.parked.fetch_add(1, SeqCst);
                if !is_new(self.gate.load(SeqCst)) {
                    thread::park();
                }
                self.parked.fetch_sub(1, SeqCst);
            }
            let join = |gate| is_new(gate).then_some(gate + 1);
            if let Ok(gate) = self.gate.fetch_update(SeqCst, SeqCst, join) {
                // SAFETY: the job was stored before the gate opened, and `run` keeps it alive
                // until the gate is closed and everyone who joined has left.
                self.work(member, unsafe { *self.job.load(Relaxed) });
                self.gate.fetch_sub(1, SeqCst);
                finished = gate / JOB;
            }
        }
    }

    /// Never unwinds, because others may still be using the caller's stack.
    fn work(&self, member: usize, job: Job<'_>) {
        let (before, from_mine) = self.shares.split_at(member);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for share in from_mine.iter().chain(before) {
                let end = share.end.load(Relaxed);
                let claim = |task| (task < end).then_some(task + 1);
                while let Ok(task) = share.next.fetch_update(Relaxed, Relaxed, claim) {
                    job(task);
                }
            }
        }));
        if outcome.is_err() {
            self.panicked.store(true, Relaxed);
        }
    }
}

/// Spins and then yields until `ready`; gives up with `false` after about a millisecond.
fn wait_briefly(ready: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS {
        if ready() {
            return true;
        }
        std::hint::spin_loop();
    }
    let start = Instant::now();
    while !ready() {
        if start.elapsed() > YIELD_FOR {
            return false;
        }
        thread::yield_now();
    }
    true
}

/// A rectangle of a matrix that one task alone may write.
pub struct Cell<'a, T> {
    column: usize,
    band: usize,
    rows: Range<usize>,
    start: *mut T,
    width: usize,
    cell_width: usize,
    matrix: PhantomData<&'a mut [T]>,
}

impl<T> Cell<'_, T> {
    /// Which column of cells this is.
    pub fn column(&self) -> usize {
        self.column
    }

    /// Which band of rows this is.
    pub fn band(&self) -> usize {
        self.band
    }

    /// The matrix rows that this cell crosses.
    pub fn rows(&self) -> Range<usize> {
        self.rows.clone()
    }

    /// This cell's part of the matrix's row `row`.
    #[inline(always)]
    pub fn row(&mut self, row: usize) -> &mut [T] {
        assert!(self.rows.contains(&row));
        let offset = row * self.width + self.column * self.cell_width;
        // SAFETY: `for_each_cell` checked that cells are in bounds and do not overlap.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(offset), self.cell_width) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_on_any_number_of_threads() {
        for threads in [1, 2, 3, 64] {
            let mut team = Team::new(threads).unwrap();
            for tasks in 0..200 {
                let mut counts = vec![0; tasks];
                team.for_each(&mut counts, |count| *count += 1);
                assert_eq!(counts, vec![1; tasks]);
            }
        }
    }

    #[test]
    fn cells_cover_their_bands_and_nothing_else() {
        let mut matrix = [0; 16];
        Team::new(3).unwrap().for_each_cell(&mut matrix, (4, 2), (&[0..1, 2..4], &[0, 1]), |mut cell| {
            let mark = 10 * (cell.band + 1) + cell.column;
            cell.rows().for_each(|row| cell.row(row).fill(mark));
        });
        assert_eq!(matrix, [10, 10, 11, 11, 0, 0, 0, 0, 20, 20, 21, 21, 20, 20, 21, 21]);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_team_goes_on() {
        let mut team = Team::new(2).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| team.map(0..8, |n| assert_ne!(n, 7)))).is_err());
        assert_eq!(team.map(0..3, |n| n * 2), [0, 2, 4]);
    }
}
