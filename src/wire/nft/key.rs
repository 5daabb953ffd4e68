//! The keys and values of set elements.

use std::net::IpAddr;

use smallvec::SmallVec;

use crate::model::Protocol;

/// A key or a map's value: fields side by side, each padded to a whole register.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Key(SmallVec<[u8; 32]>);

impl Key {
    pub fn address(self, address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => self.field(&address.octets()),
            IpAddr::V6(address) => self.field(&address.octets()),
        }
    }

    pub fn protocol(self, protocol: Protocol) -> Self {
        self.field(&[protocol.number(), 0, 0, 0])
    }

    pub fn port(self, port: u16) -> Self {
        let [high, low] = port.to_be_bytes();
        self.field(&[high, low, 0, 0])
    }

    /// A priority, a random number or a hash, which the kernel keeps in host byte order.
    pub fn number(self, number: u32) -> Self {
        self.field(&number.to_ne_bytes())
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    fn field(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }
}

impl From<IpAddr> for Key {
    fn from(address: IpAddr) -> Self {
        Self::default().address(address)
    }
}

impl From<&[u8]> for Key {
    fn from(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }
}

impl AsRef<[u8]> for Key {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
