//! Sizes, durations and pairs, as people type and read them.

const SIZES: &[(&str, f64)] = &[("", 1.0), ("m", 1.0), ("g", 1024.0), ("t", 1024.0 * 1024.0)];
const DURATIONS: &[(&str, f64)] =
    &[("", 1e3), ("ms", 1.0), ("s", 1e3), ("m", 60e3), ("h", 3600e3), ("d", 86_400e3)];

/// Parses `512M`, `1.5G` or `2GiB`. Units are powers of 1,024, and a bare number is in MiB.
pub fn mebibytes(text: &str) -> Result<u64, String> {
    let text = text.to_ascii_lowercase();
    let short = text.strip_suffix("ib").or(text.strip_suffix('b'));
    let short = short.filter(|rest| rest.ends_with(char::is_alphabetic));
    quantity(short.unwrap_or(&text), SIZES)
        .filter(|mebibytes| mebibytes.fract() == 0.0)
        .and_then(count)
        .ok_or_else(|| "expected a whole number of MiB, written like 512M or 2G".into())
}

/// Parses `0.5`, `90s`, `15m` or `2h`. A bare number is in seconds.
pub fn milliseconds(text: &str) -> Result<u64, String> {
    quantity(text, DURATIONS)
        .and_then(count)
        .ok_or_else(|| "expected a time of at least 1ms, written like 30, 0.5s, 15m or 2h".into())
}

/// Parses `KEY=VALUE`. The value may be empty, or hold more `=`.
pub fn pair(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((key, value)) if !key.is_empty() => Ok((key.into(), value.into())),
        _ => Err("expected KEY=VALUE".into()),
    }
}

fn quantity(text: &str, units: &[(&str, f64)]) -> Option<f64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let (_, factor) = units.iter().find(|(name, _)| *name == unit)?;
    Some(number.trim().parse::<f64>().ok()? * factor)
}

#[expect(clippy::cast_sign_loss, reason = "the range is checked")]
fn count(value: f64) -> Option<u64> {
    (1.0..1e15).contains(&value).then(|| value.round() as u64)
}

/// Writes a size such as `1.5 MiB`.
pub fn size(bytes: u64) -> String {
    let mut value = bytes as f64;
    let mut unit = "B";
    for larger in ["KiB", "MiB", "GiB", "TiB"] {
        if value >= 1024.0 {
            value /= 1024.0;
            unit = larger;
        }
    }
    let decimals = usize::from(value < 10.0 && value.fract() != 0.0);
    format!("{value:.decimals$} {unit}")
}

/// Writes a duration in its largest unit that has two whole ones, such as `90s` or `15m`.
pub fn duration(milliseconds: u64) -> String {
    match milliseconds.div_ceil(1000) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

/// Writes milliseconds since 1970 as a time in UTC, to the second.
pub fn time(milliseconds: u64) -> String {
    let time = i64::try_from(milliseconds / 1000).ok().map(jiff::Timestamp::from_second);
    time.and_then(Result::ok).map_or_else(|| milliseconds.to_string(), |time| time.to_string())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for text in ["1536", "1536M", "1536mb", "1536 MiB", "1.5G", "1.5GiB"] {
            assert_eq!(mebibytes(text), Ok(1536), "{text}");
        }
        for text in ["", "0", "-1G", "1.5", "512B", "512K", "G", "1e3", "inf", "nan"] {
            assert!(mebibytes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_bare_time_is_in_seconds() {
        for (text, expected) in [("2", 2000), ("0.1", 100), ("250ms", 250), ("1.5h", 5_400_000)] {
            assert_eq!(milliseconds(text), Ok(expected), "{text}");
        }
        for text in ["", "0", "-1", "1w", "99999999999999999999"] {
            assert!(milliseconds(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_are_written_in_the_nearest_unit() {
        let written = [0, 4096, 1536 << 10, 512 << 20].map(size);
        assert_eq!(written, ["0 B", "4 KiB", "1.5 MiB", "512 MiB"]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_text_is_an_error_or_a_positive_amount(text in "[-0-9. ]{0,22}[a-zA-Zé]{0,3}|\\PC*") {
            prop_assert_ne!(mebibytes(&text), Ok(0));
            prop_assert_ne!(milliseconds(&text), Ok(0));
        }

        #[test]
        fn a_written_duration_reads_back_within_a_factor_of_two(time in 1000..1_000_000_000_000u64) {
            let read = milliseconds(&duration(time)).unwrap();
            prop_assert!((time / 2..time * 2).contains(&read));
        }
    }
}
