//! The innermost loop of a rollback: making pages equal others.

use std::fs::File;
use std::os::unix::fs::FileExt;

use coppice_snapshot::{LINE, PAGE_SIZE, Page, PageNumber, prefetch};

/// One page to put right.
pub struct Job<'a> {
    pub number: PageNumber,
    pub page: &'a mut Page,
    pub wanted: &'a Page,
    /// A file that has the same, if that is quicker to read.
    pub in_file: Option<&'a File>,
    /// Set if it was not right already.
    pub changed: bool,
}

impl<'a> Job<'a> {
    pub fn new(number: PageNumber, page: &'a mut Page, wanted: &'a Page) -> Self {
        Self { number, page, wanted, in_file: None, changed: false }
    }
}

/// The pages that these jobs have changed.
pub fn changed(jobs: &[Job<'_>]) -> impl Iterator<Item = PageNumber> {
    jobs.iter().filter(|job| job.changed).map(|job| job.number)
}

/// Does the jobs. Only the cache lines that differ are written, so a page that is right already is
/// never copied on write.
pub fn pages(jobs: &mut [Job<'_>]) {
    #[target_feature(enable = "avx2")]
    fn with_avx2(jobs: &mut [Job<'_>]) {
        run(jobs);
    }
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the CPU has it.
        unsafe { with_avx2(jobs) }
    } else {
        run(jobs);
    }
}

/// Scattered pages miss the TLB and every cache, and the hardware never prefetches across pages.
/// So all their addresses are translated at once, and each job fetches the next one's pages.
#[inline(always)]
fn run(mut jobs: &mut [Job<'_>]) {
    jobs.iter().flat_map(|job| [&*job.page, job.wanted]).for_each(|page| prefetch(page.as_ptr()));
    let mut buffer = [0; PAGE_SIZE];
    while let [job, rest @ ..] = jobs {
        let offset = job.number.offset();
        let read = job.in_file.is_some_and(|file| file.read_exact_at(&mut buffer, offset).is_ok());
        let wanted = if read { &buffer } else { job.wanted };
        let next = rest.first().unwrap_or(job);
        let next = [next.page.as_ptr(), next.wanted.as_ptr()];
        let lines = job.page.as_chunks_mut::<LINE>().0.iter_mut().zip(wanted.as_chunks().0);
        for (n, (line, wanted)) in lines.enumerate() {
            next.into_iter().for_each(|page| prefetch(page.wrapping_add(n * LINE)));
            if line != wanted {
                *line = *wanted;
                job.changed = true;
            }
        }
        jobs = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_difference_in_any_byte_is_reverted_and_reported() {
        let wanted = &[7; 4096];
        for byte in 0..wanted.len() {
            let mut ours = [*wanted; 3];
            ours[1][byte] = 0;
            let mut jobs = ours.each_mut().map(|page| Job::new(PageNumber(0), page, wanted));
            pages(&mut jobs);
            assert_eq!(jobs.map(|job| job.changed), [false, true, false]);
            assert!(ours[1] == *wanted);
        }
    }
}
