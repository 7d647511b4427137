-- For filters. The hub fills these in when it starts.
ALTER TABLE job_summaries ADD COLUMN agent TEXT;
ALTER TABLE job_summaries ADD COLUMN job_group TEXT;
ALTER TABLE job_summaries ADD COLUMN repository_name TEXT;
INSERT INTO outdated_jobs SELECT id FROM jobs WHERE TRUE ON CONFLICT DO NOTHING;

-- The name of the folder of a repository that has no address.
ALTER TABLE repositories ADD COLUMN folder TEXT;

-- Why a job that has ended needs a person, or null once it does not.
ALTER TABLE job_summaries ADD COLUMN need TEXT;
-- Of earlier jobs, only those of the last week that the hub ran count, and all that wait for approval.
UPDATE job_summaries SET need = CASE WHEN state = 'succeeded' THEN 'result' ELSE 'failure' END
  WHERE finished_at > (SELECT MAX(finished_at) FROM job_summaries) - 604800000
    AND (state IN ('failed', 'timed_out', 'lost') OR (state = 'succeeded' AND has_result))
    AND id NOT IN (SELECT job FROM collected);
UPDATE job_summaries SET need = 'approval' WHERE id IN (SELECT job FROM publications WHERE awaits_approval);
UPDATE job_summaries SET need = NULL WHERE need IS NOT NULL AND EXISTS (
  SELECT 1 FROM jobs AS own JOIN jobs AS later ON later.branch_of = own.branch_of
  WHERE own.sequence = job_summaries.sequence AND later.branch_of <> later.id AND later.sequence > own.sequence);

-- What was dismissed while it lasts, such as a node's trouble. `mark` tells that trouble from a later one.
CREATE TABLE dismissals (
  subject TEXT PRIMARY KEY,
  mark TEXT NOT NULL
);
