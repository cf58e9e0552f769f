CREATE TABLE customers (id integer PRIMARY KEY, name text NOT NULL, city text, joined date);
INSERT INTO customers VALUES (1, 'Customer One', 'Lisbon', '2024-01-05'), (2, 'Customer Two', 'Oslo', '2024-01-20');

CREATE DATABASE warehouse;
