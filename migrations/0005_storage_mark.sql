-- Ties the database to its storage: the object `marks/NAME` is there, and in no other. It has one row at most.
CREATE TABLE storage_mark (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    name text NOT NULL,
    -- As the first process spelled it. Only messages use it, since a storage may be moved or mounted elsewhere.
    location text NOT NULL
);
