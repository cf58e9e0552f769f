CREATE TABLE `dim_customer` (
    `surrogate_key` bigint NOT NULL PRIMARY KEY,
    `id` bigint,
    `name` longtext,
    `city` longtext,
    `joined` date,
    `valid_from` datetime(6),
    `valid_to` datetime(6),
    `is_current` tinyint(1),
    `is_inferred` tinyint(1)
) ENGINE = InnoDB DEFAULT CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;
