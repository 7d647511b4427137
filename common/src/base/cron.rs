//! When a cron expression comes due in a time zone.

use crate::Error;
use crate::base::text::{one_line, quoted};
use croner::Cron;
use jiff::Timestamp;
use jiff::tz::TimeZone;

pub struct Timetable {
    cron: Cron,
    zone: TimeZone,
}

impl Timetable {
    pub fn new(cron: &str, zone: &str) -> Result<Self, Error> {
        let no_cron = |why: &str| {
            Error::invalid(format!(
                "{} is not a cron expression ({})",
                quoted(cron),
                one_line(why.trim_end_matches('.'))
            ))
            .hint("give minute, hour, day, month and weekday, as in '30 2 * * MON-FRI'")
            .in_field("cron")
        };
        if cron.len() > 256 || !cron.is_ascii() || cron.split_whitespace().count() > 6 {
            return Err(no_cron("it is too long, or not ASCII"));
        }
        let cron = cron.parse::<Cron>().map_err(|error| no_cron(&error.to_string()))?;
        let known = TimeZone::get(zone).ok().filter(|zone| zone.iana_name().is_some());
        let zone = known.ok_or_else(|| {
            Error::invalid(format!("{} is not a time zone", quoted(zone)))
                .hint("give one as in `Europe/Berlin` or `UTC`, or install tzdata")
                .in_field("time_zone")
        })?;
        Ok(Self { cron, zone })
    }

    /// `None` if there is no such time.
    pub fn next_after(&self, time: Timestamp) -> Option<Timestamp> {
        let from = whole_second(time)?.to_zoned(self.zone.clone());
        self.cron
            .find_next_occurrence(&from, false)
            .ok()
            .map(|next| next.timestamp())
            .filter(|next| *next > time)
    }

    pub fn first_after(&self, time: Timestamp) -> Result<Timestamp, Error> {
        let never = || {
            Error::invalid(format!("{} never comes due", quoted(self.cron.as_str())))
                .hint("check its day and month")
                .in_field("cron")
        };
        self.next_after(time).ok_or_else(never)
    }

    /// The one firing that stands for all those from `due` until `now`: the last of them.
    pub fn catch_up(&self, due: Timestamp, now: Timestamp) -> Timestamp {
        let from = whole_second(now).map(|now| now.to_zoned(self.zone.clone()));
        let near = from.and_then(|from| self.cron.find_previous_occurrence(&from, true).ok());
        let near = near.map(|near| near.timestamp()).filter(|near| (due..=now).contains(near)).unwrap_or(due);
        // Only the search forwards finds a time that a change of the clocks has moved.
        let later = std::iter::successors(Some(near), |time| self.next_after(*time));
        later.take_while(|time| *time <= now).last().unwrap_or(due)
    }
}

fn whole_second(time: Timestamp) -> Option<Timestamp> {
    Timestamp::from_second(time.as_second()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(text: &str) -> Timestamp {
        text.parse().unwrap()
    }

    /// Berlin's clocks go from 02:00 to 03:00 on 29 March 2026, and from 03:00 back to 02:00 on 25 October.
    fn in_berlin(cron: &str) -> Timetable {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        Timetable { zone, ..Timetable::new(cron, "UTC").unwrap() }
    }

    fn firings(cron: &str, after: &str) -> Vec<String> {
        let table = in_berlin(cron);
        let times = std::iter::successors(Some(at(after)), |time| table.next_after(*time)).skip(1).take(3);
        times.map(|time| time.to_zoned(table.zone.clone()).strftime("%d %H:%M%:z").to_string()).collect()
    }

    #[test]
    fn a_time_of_day_runs_once_on_the_days_when_it_is_left_out_or_comes_twice() {
        assert_eq!(
            firings("30 2 * * *", "2026-03-28T00:00Z"),
            ["28 02:30+01:00", "29 03:00+02:00", "30 02:30+02:00"]
        );
        assert_eq!(
            firings("30 2 * * *", "2026-10-24T00:00Z"),
            ["24 02:30+02:00", "25 02:30+02:00", "26 02:30+01:00"]
        );
        // From between the two.
        assert_eq!(firings("30 2 * * *", "2026-10-25T01:10Z")[0], "26 02:30+01:00");
    }

    #[test]
    fn several_times_a_day_follow_the_wall_clock() {
        assert_eq!(
            firings("30 * * * *", "2026-03-29T00:00Z"),
            ["29 01:30+01:00", "29 03:30+02:00", "29 04:30+02:00"]
        );
        assert_eq!(
            firings("30 * * * *", "2026-10-25T00:00Z"),
            ["25 02:30+02:00", "25 02:30+01:00", "25 03:30+01:00"]
        );
        assert_eq!(firings("30 2,14 * * *", "2026-03-29T00:00Z")[0], "29 14:30+02:00");
    }

    #[test]
    fn missed_firings_come_to_one() {
        for (cron, due, now, expected) in [
            ("0 12 * * *", "2026-01-01T11:00Z", "2026-01-01T11:00:00.2Z", "2026-01-01T11:00Z"),
            ("0 12 * * *", "2026-01-01T11:00Z", "2026-01-09T10:59Z", "2026-01-08T11:00Z"),
            ("* * * * * *", "2020-01-01T00:00Z", "2026-01-01T00:00:07.9Z", "2026-01-01T00:00:07Z"),
            ("30 2 * * *", "2026-03-27T01:30Z", "2026-03-29T05:00Z", "2026-03-29T01:00Z"),
            ("30 2 * * *", "2026-10-24T00:30Z", "2026-10-25T01:45Z", "2026-10-25T00:30Z"),
        ] {
            assert_eq!(in_berlin(cron).catch_up(at(due), at(now)), at(expected), "{cron} at {now}");
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for cron in ["", "* * *", "61 * * * *", "*/0 * * * *", "@reboot", "0 0 * * é", "0 0 0 1 1 * 2030"] {
            assert!(
                Timetable::new(cron, "UTC").err().unwrap().to_string().contains("not a cron expression"),
                "{cron}"
            );
        }
        for zone in ["Mars/Olympus", "", "+02:00", "../../etc/passwd", "Etc/Unknown"] {
            assert!(
                Timetable::new("@daily", zone).err().unwrap().to_string().contains("not a time zone"),
                "{zone}"
            );
        }
        assert!(
            in_berlin("0 0 30 2 *")
                .first_after(at("2026-01-01T00:00Z"))
                .unwrap_err()
                .to_string()
                .contains("never")
        );
    }
}
