CREATE TABLE [dim_customer] (
    [surrogate_key] bigint NOT NULL PRIMARY KEY,
    [id] bigint,
    [name] nvarchar(max),
    [city] nvarchar(max),
    [joined] date,
    [valid_from] datetime2(6),
    [valid_to] datetime2(6),
    [is_current] bit,
    [is_inferred] bit
);
