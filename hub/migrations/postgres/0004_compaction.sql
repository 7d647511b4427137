-- The blob that holds a pack, if that is not its own. It is empty for a pack that a later one has taken in.
ALTER TABLE shared_packs ADD COLUMN stored_as TEXT;

-- The pack whose entries come before those of this one's blob.
ALTER TABLE private_packs ADD COLUMN base TEXT;
ALTER TABLE private_packs ADD COLUMN bytes BIGINT NOT NULL DEFAULT 0;
ALTER TABLE private_packs ADD COLUMN added_at BIGINT NOT NULL DEFAULT 0;
CREATE INDEX snapshots_by_repository ON private_packs (repository) WHERE snapshot_commit IS NOT NULL;

-- When somebody last learnt that the hub has it.
ALTER TABLE lfs_objects ADD COLUMN used_at BIGINT NOT NULL DEFAULT 0;
