ALTER TABLE publications ADD COLUMN awaits_approval BOOLEAN NOT NULL DEFAULT FALSE;
UPDATE publications SET awaits_approval = TRUE WHERE record ->> 'state' = 'held';
CREATE INDEX publications_to_approve ON publications (job) WHERE awaits_approval;

ALTER TABLE egress ADD COLUMN has_denials BOOLEAN NOT NULL DEFAULT FALSE;
UPDATE egress SET has_denials = TRUE WHERE EXISTS (SELECT 1 FROM json_each(contacts) WHERE value ->> 'verdict' = 'denied');

-- What each job needs that another job may need too: the key of a blob, or the id of the job that it follows.
CREATE TABLE job_links (
    job TEXT NOT NULL,
    target TEXT NOT NULL,
    PRIMARY KEY (job, target)
) WITHOUT ROWID;
CREATE INDEX job_links_by_target ON job_links (target);

-- The jobs whose rows the hub writes again when it starts, with what SQL cannot work out.
ALTER TABLE unsealed_jobs RENAME TO outdated_jobs;
INSERT OR IGNORE INTO outdated_jobs SELECT id FROM jobs;
