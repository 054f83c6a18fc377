-- What an agent may do in the shop, once the extension is there and trusts an issuer.

SELECT deputy.protect('orders', read => 'orders:read', update => 'refunds:execute');
SELECT deputy.protect('refunds', read => 'orders:read', insert => 'refunds:execute');
SELECT deputy.protect('order_items', parent => 'orders', read => 'orders:read');
SELECT deputy.share('products', read => 'orders:read');
SELECT deputy.require_approval('refunds:execute');
