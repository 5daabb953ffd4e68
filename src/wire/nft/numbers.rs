//! The numbers of the attributes that several kinds of message share.

/// Every message about a table or its contents names the table in its first attribute.
pub const TABLE: u16 = 1;
/// A rule's chain, and the name of a set or of a stateful object.
pub const NAME: u16 = 2;
pub const CHAIN_NAME: u16 = 3;
pub const DATA_VALUE: u16 = 1;
pub const DATA_VERDICT: u16 = 2;
pub const VERDICT_CODE: u16 = 1;
pub const VERDICT_CHAIN: u16 = 2;
pub const LIST_MEMBER: u16 = 1;
pub const RULE_HANDLE: u16 = 3;
pub const RULE_EXPRESSIONS: u16 = 4;
pub const RULE_USERDATA: u16 = 7;
pub const EXPRESSION_NAME: u16 = 1;
pub const EXPRESSION_DATA: u16 = 2;
pub const ELEMENT_LIST: u16 = 3;
pub const ELEMENT_KEY: u16 = 1;
pub const ELEMENT_DATA: u16 = 2;
pub const OBJECT_TYPE: u16 = 3;
pub const OBJECT_DATA: u16 = 4;
pub const OBJECT_COUNTER: u32 = 1;
pub const TABLE_FLAGS: u16 = 2;
pub const TABLE_OWNER: u16 = 7;
pub const CHAIN_HOOK: u16 = 4;
pub const HOOK_DEVICE: u16 = 3;
pub const SET_FLAGS: u16 = 3;
pub const SET_KEY_LENGTH: u16 = 5;
pub const SET_DATA_LENGTH: u16 = 7;
pub const ELEMENT_TIMEOUT: u16 = 4;
pub const ELEMENT_EXPIRY: u16 = 5;
pub const ELEMENT_USERDATA: u16 = 6;
pub const ELEMENT_EXPRESSION: u16 = 7;
pub const COUNTER_BYTES: u16 = 1;
pub const COUNTER_PACKETS: u16 = 2;
pub const SET_DATA_TYPE: u16 = 6;
pub const IMMEDIATE_DATA: u16 = 2;
pub const CHAIN_POLICY: u16 = 5;
pub const CHAIN_TYPE: u16 = 7;
pub const HOOK_NUMBER: u16 = 1;
pub const EXTENSION_NAME: u16 = 1;
pub const EXTENSION_REVISION: u16 = 2;
pub const EXTENSION_DATA: u16 = 3;
