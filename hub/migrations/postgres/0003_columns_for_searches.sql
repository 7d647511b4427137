-- PostgreSQL reads no JSON that spells out a NUL, which a reason or a path may have.
ALTER TABLE publications ADD COLUMN awaits_approval BOOLEAN NOT NULL DEFAULT FALSE;
UPDATE publications SET awaits_approval = TRUE
    WHERE CAST(replace(record, '\u0000', '\u0001') AS JSONB) ->> 'state' = 'held';
CREATE INDEX publications_to_approve ON publications (job) WHERE awaits_approval;

ALTER TABLE egress ADD COLUMN has_denials BOOLEAN NOT NULL DEFAULT FALSE;
UPDATE egress SET has_denials = TRUE
    WHERE CAST(replace(contacts, '\u0000', '\u0001') AS JSONB) @> '[{"verdict": "denied"}]';

CREATE TABLE job_links (
    job TEXT COLLATE "C" NOT NULL,
    target TEXT COLLATE "C" NOT NULL,
    PRIMARY KEY (job, target)
);
CREATE INDEX job_links_by_target ON job_links (target);

ALTER TABLE unsealed_jobs RENAME TO outdated_jobs;
INSERT INTO outdated_jobs SELECT id FROM jobs ON CONFLICT DO NOTHING;
