pub(crate) unsafe fn run(_: &crate::ops::Norm) {
    unimplemented!()
}
