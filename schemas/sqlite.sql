CREATE TABLE "dim_customer" (
    "surrogate_key" integer NOT NULL PRIMARY KEY,
    "id" integer,
    "name" text,
    "city" text,
    "joined" text,
    "valid_from" text,
    "valid_to" text,
    "is_current" integer,
    "is_inferred" integer
);
