CREATE TABLE "dim_customer" (
    "surrogate_key" bigint NOT NULL PRIMARY KEY,
    "id" bigint,
    "name" varchar,
    "city" varchar,
    "joined" date,
    "valid_from" timestamp with time zone,
    "valid_to" timestamp with time zone,
    "is_current" boolean,
    "is_inferred" boolean
);
