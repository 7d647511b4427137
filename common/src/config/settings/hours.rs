//! A stretch of the day, on all days of the week or on some.

use crate::Error;
use crate::base::text::quoted;
use jiff::civil::DateTime;
use std::fmt;
use std::str::FromStr;

const DAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
const WHOLE_DAY: u32 = 24 * 60;

/// As in `22:00-07:00`, `Mon-Fri 19:00-08:00` or `Sat-Sun`. The days are those on which it begins.
#[derive(Debug, Clone, PartialEq)]
pub struct Hours {
    text: String,
    /// The first and the last, from 0 for Monday.
    days: (usize, usize),
    /// Minutes from midnight. If the second is the smaller, it is on the next day.
    minutes: (u32, u32),
}

impl Hours {
    pub fn contains(&self, moment: DateTime) -> bool {
        let ((first, last), (from, until)) = (self.days, self.minutes);
        let begins_on = |day: usize| (day + 7 - first) % 7 <= (last + 7 - first) % 7;
        let today = moment.weekday().to_monday_zero_offset() as usize;
        let minute = moment.hour() as u32 * 60 + moment.minute() as u32;
        if from < until {
            begins_on(today) && (from..until).contains(&minute)
        } else {
            (begins_on(today) && minute >= from) || (begins_on(today + 6) && minute < until)
        }
    }
}

fn day(text: &str) -> Option<usize> {
    DAYS.iter().position(|day| text.len() >= 3 && day.starts_with(text))
}

fn minute(text: &str) -> Option<u32> {
    let (hour, minute) = text.split_once(':').filter(|(_, minute)| minute.len() == 2)?;
    let (hour, minute) = (u32::from(hour.parse::<u8>().ok()?), u32::from(minute.parse::<u8>().ok()?));
    Some(hour * 60 + minute).filter(|total| minute < 60 && *total <= WHOLE_DAY)
}

fn range<T>(text: &str, read: impl Fn(&str) -> Option<T>) -> Option<(T, T)> {
    let (from, to) = text.split_once(['-', '–']).unwrap_or((text, text));
    read(from.trim()).zip(read(to.trim()))
}

impl FromStr for Hours {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let plain = text.trim().to_lowercase();
        let (days, times) = plain.split_at(plain.find(|c: char| c.is_ascii_digit()).unwrap_or(plain.len()));
        let days = if days.is_empty() && !times.is_empty() { Some((0, 6)) } else { range(days, day) };
        let minutes = if times.is_empty() { Some((0, WHOLE_DAY)) } else { range(times, minute) };
        match (days, minutes) {
            (Some(days), Some(minutes)) if minutes.0 != minutes.1 && minutes.0 < WHOLE_DAY => {
                Ok(Self { text: text.trim().to_owned(), days, minutes })
            }
            _ => Err(Error::invalid(format!("{} is not a range of times", quoted(text)))
                .hint("use the 24-hour clock, as in 22:00-07:00, Mon-Fri 19:00-08:00 or Sat-Sun")),
        }
    }
}

impl fmt::Display for Hours {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Day 1 is a Monday.
    fn holds(hours: &str, day: i8, hour: i8, minute: i8) -> bool {
        hours.parse::<Hours>().unwrap().contains(jiff::civil::datetime(2024, 1, day, hour, minute, 0, 0))
    }

    #[test]
    fn a_night_belongs_to_the_day_on_which_it_begins() {
        let nights = "Mon-Fri 19:00-8:00";
        assert!(holds(nights, 1, 19, 0) && holds(nights, 2, 7, 59) && holds(nights, 6, 7, 59));
        assert!(!holds(nights, 1, 7, 0) && !holds(nights, 2, 8, 0) && !holds(nights, 6, 19, 0));
    }

    #[test]
    fn days_wrap_round_the_week_and_either_part_may_be_left_out() {
        assert!(holds("sat – Monday", 1, 23, 59) && holds("Sat-Mon", 7, 0, 0) && !holds("Sat-Mon", 2, 0, 0));
        assert!(holds("Wed", 3, 12, 0) && !holds("Wed", 4, 12, 0));
        assert!(holds("12:00 - 24:00", 4, 23, 59) && !holds("12:00-24:00", 4, 11, 59));
    }

    #[test]
    fn what_is_ambiguous_or_no_time_is_refused() {
        for text in
            ["", "9-5", "7:00pm-6:00am", "22:00", "8:00-8:00", "22:60-23:00", "24:00-25:00", "T", "é 1"]
        {
            assert!(text.parse::<Hours>().unwrap_err().to_string().contains("24-hour clock"), "{text}");
        }
    }
}
