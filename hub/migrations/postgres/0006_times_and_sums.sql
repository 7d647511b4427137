-- In milliseconds. It is null for what an earlier release stored.
ALTER TABLE log_chunks ADD COLUMN received_at BIGINT;

-- These repeat parts of `booking`, so that the database can sum them. The last three are 0 or 1.
ALTER TABLE spending ADD COLUMN agent TEXT COLLATE "C";
ALTER TABLE spending ADD COLUMN cost BIGINT NOT NULL DEFAULT 0;
ALTER TABLE spending ADD COLUMN tokens BIGINT NOT NULL DEFAULT 0;
ALTER TABLE spending ADD COLUMN is_partial BIGINT NOT NULL DEFAULT 0;
ALTER TABLE spending ADD COLUMN is_last BIGINT NOT NULL DEFAULT 0;
ALTER TABLE spending ADD COLUMN is_last_of_agent BIGINT NOT NULL DEFAULT 0;
-- A job chooses its models' names, and JSONB refuses a NUL.
UPDATE spending SET (agent, cost, tokens, is_partial) = (
    SELECT entry ->> 'agent',
        LEAST(COALESCE(CAST(entry ->> 'cost' AS NUMERIC), 0), 1099511627776),
        (SELECT LEAST(COALESCE(SUM(CAST(counts.value AS NUMERIC)), 0), 1099511627776)
            FROM jsonb_each(entry #> '{usage,models}') AS models, jsonb_each_text(models.value) AS counts),
        CASE WHEN entry ->> 'is_priced' = 'false' OR entry #>> '{usage,is_partial}' = 'true'
            OR entry #>> '{usage,models}' = '{}' THEN 1 ELSE 0 END
    FROM (SELECT CAST(replace(booking, '\u0000', '\u0020') AS JSONB) AS entry) AS parsed);
UPDATE spending SET
    is_last = CAST(NOT EXISTS (SELECT 1 FROM spending AS later
        WHERE later.job = spending.job AND later.number > spending.number) AS INTEGER),
    is_last_of_agent = CAST(NOT EXISTS (SELECT 1 FROM spending AS later
        WHERE later.job = spending.job AND later.number > spending.number
            AND later.agent IS NOT DISTINCT FROM spending.agent) AS INTEGER);
DROP INDEX spending_by_day;
CREATE INDEX spending_by_day ON spending
    (day, repository, agent, person, submitted_at, cost, tokens, is_partial, is_last, is_last_of_agent);
