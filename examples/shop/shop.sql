CREATE TABLE customers (id int PRIMARY KEY, name text, updated_at timestamptz);
CREATE TABLE addresses (id int PRIMARY KEY, customer_id int, kind text, city text, updated_at timestamptz);
CREATE TABLE categories (id int PRIMARY KEY, name text, updated_at timestamptz);
CREATE TABLE subcategories (id int PRIMARY KEY, category_id int, name text, updated_at timestamptz);
CREATE TABLE products (id int PRIMARY KEY, subcategory_id int, name text, updated_at timestamptz);
CREATE TABLE orders (id int PRIMARY KEY, customer_id int, product_id int, amount numeric(12, 2), ordered_at timestamptz);
-- A deleted address must name its customer.
ALTER TABLE addresses REPLICA IDENTITY FULL;

INSERT INTO customers VALUES (1, 'Customer One', '2024-01-01Z');
INSERT INTO addresses VALUES (1, 1, 'home', 'Lisbon', '2024-01-01Z'), (2, 1, 'work', 'Porto', '2024-01-01Z');
INSERT INTO categories VALUES (1, 'Tools', '2024-01-01Z');
INSERT INTO subcategories VALUES (1, 1, 'Saws', '2024-01-01Z');
INSERT INTO products VALUES (1, 1, 'Hand saw', '2024-01-01Z');
INSERT INTO orders VALUES (1, 1, 1, 19.90, '2024-02-10Z'), (2, 1, 1, 39.80, '2024-04-10Z');
